"""Endings with their Monte Carlo completions, and the tree of prefixes that they share."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.data.tokens import END, PAD


@dataclass(frozen=True)
class Branches:
    """What a sampler hands a scorer.

    Branch 0 of a row is its ending. It forks after every `stride` tokens, F times in all, and
    branch 1 + f * M + m is the m-th completion from fork f. So a row has P = 1 + F * M. A prefix
    that is already whole is its own completion.
    """

    tokens: Tensor  # [B, P, T]
    log_probs: Tensor  # [B, T], of the ending's tokens under the policy that drew them

    @property
    def endings(self) -> Tensor:
        return self.tokens[:, 0]


@dataclass(frozen=True)
class TrieLevel:
    """The prefixes of one length, as N nodes."""

    parents: Tensor  # [N] or [B, K], each node's place in the level before
    tokens: Tensor  # [N], each node's last token
    nodes: Tensor  # [B, P], each branch's node; -1 once a merged branch has ended


@dataclass(frozen=True)
class UniqueBranches:
    """The U different branches of a batch. Most completions of a long prefix are alike."""

    rows: Tensor  # [U], ascending
    tokens: Tensor  # [U, T]
    inverse: Tensor  # [B, P], each branch's place among them

    @classmethod
    def of(cls, tokens: Tensor) -> "UniqueBranches":
        marked = torch.cat([roots(tokens)[..., None], tokens], dim=2).flatten(0, 1)
        found, inverse = marked.unique(dim=0, return_inverse=True)
        return cls(found[:, 0], found[:, 1:], inverse.view(tokens.shape[:2]))


def forks_in(length: int, stride: int) -> int:
    """F, for endings of `length` tokens. The whole ending needs no completion."""
    return (length - 1) // stride


def rollouts_in(tokens: Tensor, stride: int) -> int:
    """M, from the shape of `tokens` [B, P, T]."""
    return (tokens.shape[1] - 1) // max(forks_in(tokens.shape[2], stride), 1)


def forked_by(depth: int, rollouts: int, stride: int) -> int:
    """How many branches of a row, the ending among them, choose their own token at `depth`."""
    return 1 + depth // stride * rollouts


def roots(tokens: Tensor) -> Tensor:
    """Each branch's node before its first token: its context. [B, P]."""
    return torch.arange(len(tokens), device=tokens.device)[:, None].expand(tokens.shape[:2])


def advance_trie(nodes: Tensor, tokens: Tensor, forked: int, merge: bool) -> TrieLevel:
    """Moves branches from `nodes` along `tokens`, both [B, P].

    With `merge`, branches that agree share a node and finished ones have none. Without, the first
    `forked` branches of a row get a node each, whatever they hold, so shapes are known in advance.
    """
    if not merge:
        branch = torch.arange(nodes.shape[1], device=nodes.device)
        row = torch.arange(len(nodes), device=nodes.device)[:, None]
        own = torch.where(branch < forked, branch, 0)
        return TrieLevel(nodes[:, :forked], tokens[:, :forked].flatten(), row * forked + own)
    going = (nodes >= 0) & (tokens != END) & (tokens != PAD)
    edges, children = torch.unique((nodes << 32 | tokens)[going], return_inverse=True)
    placed = torch.full_like(tokens, -1).masked_scatter_(going, children)
    return TrieLevel(edges >> 32, edges & (2**32 - 1), placed)


def distinct_prefixes(tokens: Tensor) -> int:
    """Those that have a next token to draw: the decoder steps that no design can avoid."""
    nodes, total = roots(tokens), len(tokens)
    for depth in range(tokens.shape[2] - 1):
        level = advance_trie(nodes, tokens[:, :, depth], forked=0, merge=True)
        nodes, total = level.nodes, total + len(level.tokens)
    return total


def chunks(rows: int, rollouts: int, forks: int, limit: int) -> Iterator[tuple[slice, range]]:
    """Covers rows and rollouts with blocks of about `limit` branches, so memory is flat in M.

    Branches share nothing across rows, so rows are split first.
    """
    share = max(1, min(rollouts, (limit - 1) // max(forks, 1)))
    height = max(1, limit // (1 + forks * min(share, rollouts)))
    for top in range(0, rows, height):
        for first in range(0, max(rollouts, 1), share):
            yield slice(top, top + height), range(first, min(first + share, rollouts))


def columns(block: range, rollouts: int, forks: int, device: torch.device) -> Tensor:
    """Which of a row's branches belong to the rollouts in `block`, after the ending itself."""
    firsts = 1 + torch.arange(forks, device=device)[:, None] * rollouts
    chosen = firsts + torch.arange(block.start, block.stop, device=device)
    return torch.cat([chosen.new_zeros(1), chosen.flatten()])
