"""Monte Carlo rollouts, and SeqGAN's reward for each token (Li et al. 2018, section 2.3).

The discriminator can score only a whole ending. So SeqGAN (Yu et al. 2017) rewards token y_t with
an estimate of Q(y_<t, y_t): the policy completes the prefix y_1..y_t M times, every completion is
scored, and the token gets the mean. The last token gets the score of the ending itself.

Layout. A context's ending and all its completions are its P *branches*, in a tensor [B, P, T].
Branch 0 is the ending, the only one that is trained on. It forks after every `stride` tokens, F
times in all, and branch 1 + f * M + m is completion m of fork f, so P = 1 + F * M. With T = 3,
M = 2 and a stride of 1, where brackets mark what is copied from the ending:

    branch 0     a  b  c     its score is the reward of c
    branch 1    [a] b  d     the mean score of branches 1 and 2 is the reward of a
    branch 2    [a] e  f
    branch 3    [a  b] c     the mean score of branches 3 and 4 is the reward of b
    branch 4    [a  b] g

Trie. All branches are decoded together, one token at a time, so there are T decoder steps and not
T^2 / 2. A row of the decoder's batch is a node of a trie: a distinct prefix, however many branches
share it. Above, the third step decodes only `a b` and `a e`, and four branches sample from the
first one's logits, each with its own random number.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.data.tokens import END, PAD, START, pad_after_end
from storyray.models.hardware import Hardware
from storyray.models.policy import OutputLayer, Policy
from storyray.models.randomness import uniforms


@dataclass(frozen=True)
class Branches:
    """Endings with their completions. A prefix that has already ended is its own completion."""

    tokens: Tensor  # [B, P, T]
    log_probs: Tensor  # [B, T], of the endings' tokens under the policy that sampled them

    @property
    def endings(self) -> Tensor:
        return self.tokens[:, 0]


@dataclass(frozen=True)
class UniqueBranches:
    """The U distinct branches of a batch. Many completions of a long prefix are the same."""

    rows: Tensor  # [U], the index of each one's context, ascending
    tokens: Tensor  # [U, T]
    inverse: Tensor  # [B, P], each branch's index among the U

    @classmethod
    def of(cls, tokens: Tensor) -> "UniqueBranches":
        with_rows = torch.cat([trie_roots(tokens)[..., None], tokens], dim=2).flatten(0, 1)
        unique, inverse = with_rows.unique(dim=0, return_inverse=True)
        return cls(unique[:, 0], unique[:, 1:], inverse.view(tokens.shape[:2]))


@dataclass(frozen=True)
class TrieLevel:
    """The N nodes at one depth of the trie, which are the prefixes of one length."""

    parents: Tensor  # [N] or [B, K], each node's index in the level before
    tokens: Tensor  # [N], each node's last token
    nodes: Tensor  # [B, P], each branch's node; with merging, -1 once the branch has ended


def token_rewards(scores: Tensor, endings: Tensor, stride: int = 1) -> Tensor:
    """Returns each token's reward [B, T]: the mean score of the completions from the next fork.

    `scores` is [B, P] and `endings` is [B, T]. Tokens that no fork follows get the ending's own
    score, as all tokens do when M is 0. Padding gets 0.
    """
    (rows, length), values = endings.shape, scores[:, :1]
    if scores.shape[1] > 1:
        fork_means = scores[:, 1:].view(rows, count_forks(length, stride), -1).mean(2)
        values = torch.cat([fork_means, values], dim=1).repeat_interleave(stride, dim=1)
    return values[:, :length] * (endings != PAD)


@torch.no_grad()
def sample_rollouts(
    policy: Policy,
    contexts: Tensor,
    rng_keys: Tensor,
    endings: Tensor | None = None,
    *,
    rollouts: range,
    length: int,
    output: OutputLayer,
    hardware: Hardware,
    stride: int = 1,
) -> Branches:
    """Samples an ending for each context, and completions of its prefixes.

    `rollouts` says which of the M completions to make, so that the work can be chunked. Given
    `endings`, it completes those instead, and the log-probabilities that it returns mean nothing.
    """
    noise = branch_uniforms(rng_keys, rollouts, length, stride)
    tokens = torch.full_like(noise, PAD, dtype=torch.long)
    log_probs = torch.zeros_like(noise[:, 0])
    nodes = trie_roots(tokens)
    if hardware.merge:  # the rows of a group have one context, and so one root
        contexts, roots = contexts.unique_consecutive(dim=0, return_inverse=True)
        nodes = roots[nodes]
    state, previous = policy.generator.encode(contexts), torch.full_like(contexts[:, 0], START)

    for depth in range(length):
        state, decoded = state.step(previous)
        # Branches that have forked sample from their nodes' logits. Merging skips finished ones.
        forked = count_forked(depth, len(rollouts), stride)
        sources = nodes[:, :forked]
        live = (sources >= 0).flatten().nonzero()[:, 0] if hardware.merge else slice(None)
        samples = output.sample(
            decoded, previous, sources.flatten()[live], noise[:, :forked, depth].flatten()[live]
        )
        sampled = _scatter(samples.tokens, live, sources.shape)
        log_probs[:, depth] = _scatter(samples.log_probs, live, sources.shape)[:, 0]
        # Branches that have not yet forked copy the ending's token.
        tokens[:, :, depth] = sampled[:, :1] if endings is None else endings[:, depth, None]
        tokens[:, 1:forked, depth] = sampled[:, 1:]

        level = advance_trie(nodes, tokens[:, :, depth], forked, hardware.merge)
        if len(level.tokens) == 0 or depth == length - 1:
            break
        state, nodes, previous = state.select(level.parents), level.nodes, level.tokens

    tokens = pad_after_end(tokens)
    return Branches(tokens, log_probs * (tokens[:, 0] != PAD))


def advance_trie(nodes: Tensor, tokens: Tensor, forked: int, merge: bool) -> TrieLevel:
    """Moves each branch from its node along its next token. `nodes` and `tokens` are [B, P].

    With `merge`, branches with the same prefix share a node, and finished ones have none. Without
    it, each of a row's first `forked` branches has its own node and the rest share the ending's,
    so that shapes do not depend on values, as a CUDA graph requires.
    """
    if not merge:
        branch = torch.arange(nodes.shape[1], device=nodes.device)
        children = trie_roots(tokens) * forked + torch.where(branch < forked, branch, 0)
        return TrieLevel(nodes[:, :forked], tokens[:, :forked].flatten(), children)
    live = (nodes >= 0) & (tokens != END) & (tokens != PAD)
    # An edge is one integer, with the parent in its high half and the token in its low half.
    edges, inverse = torch.unique((nodes << 32 | tokens)[live], return_inverse=True)
    children = torch.full_like(tokens, -1).masked_scatter_(live, inverse)
    return TrieLevel(edges >> 32, edges & (2**32 - 1), children)


def trie_roots(tokens: Tensor) -> Tensor:
    """Returns each branch's node before its first token [B, P], which is its context's index."""
    return torch.arange(len(tokens), device=tokens.device)[:, None].expand(tokens.shape[:2])


def count_forks(length: int, stride: int) -> int:
    """Returns F for endings of `length` tokens. No fork follows the last token."""
    return (length - 1) // stride


def count_rollouts(tokens: Tensor, stride: int) -> int:
    """Returns M for branches [B, P, T]."""
    return (tokens.shape[1] - 1) // max(count_forks(tokens.shape[2], stride), 1)


def count_forked(depth: int, rollouts: int, stride: int) -> int:
    """Returns how many of a row's branches, with the ending, sample their own token at `depth`."""
    return 1 + depth // stride * rollouts


def branch_uniforms(rng_keys: Tensor, rollouts: range, length: int, stride: int) -> Tensor:
    """Returns the random number with which each token of each branch is sampled, [B, P, T].

    A rollout's numbers depend on its index alone, and not on M or on how the work is chunked.
    """
    steps = torch.arange(length, device=rng_keys.device)
    rollout = torch.arange(rollouts.start, rollouts.stop, device=rng_keys.device)
    streams = (1 + rollout * length + steps[stride - 1 : -1 : stride, None]).flatten()
    return uniforms(rng_keys, torch.cat([streams.new_zeros(1), streams])[:, None] * length + steps)


def _scatter(values: Tensor, live: Tensor | slice, shape: torch.Size) -> Tensor:
    """Puts the live branches' `values` into `shape`, with 0 (which is PAD) for the others."""
    if isinstance(live, slice):
        return values.view(shape)
    return values.new_zeros(shape.numel()).index_copy_(0, live, values).view(shape)
