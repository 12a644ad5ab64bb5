"""Sampling endings together with their Monte Carlo completions (Li et al. 2018, section 2.3).

All the branches of a batch grow as one tree, a token at a time. So there are T decoder steps and
not T^2 / 2, and a prefix is decoded once however many branches pass through it.
"""

import torch
from torch import Tensor

from storyray.data.tokens import PAD, START, pad_after_end
from storyray.models.branches import (
    Branches,
    advance_trie,
    forked_by,
    forks_in,
    roots,
)
from storyray.models.hardware import Hardware
from storyray.models.policy import OutputLayer, Policy
from storyray.models.randomness import uniforms


def branch_uniforms(rng_keys: Tensor, rollouts: range, length: int, stride: int) -> Tensor:
    """The random number behind each token of each branch, [B, P, T].

    A rollout's numbers depend on its index alone, not on M or on how the work is chunked.
    """
    steps = torch.arange(length, device=rng_keys.device)
    rollout = torch.arange(rollouts.start, rollouts.stop, device=rng_keys.device)
    streams = (1 + rollout * length + steps[stride - 1 : -1 : stride, None]).flatten()
    return uniforms(rng_keys, torch.cat([streams.new_zeros(1), streams])[:, None] * length + steps)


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
    """Samples an ending for each context, or takes `endings`, and completes their prefixes.

    The log-probabilities mean something only for endings that were sampled here.
    """
    noise = branch_uniforms(rng_keys, rollouts, length, stride)
    tokens = torch.full_like(noise, PAD, dtype=torch.long)
    log_probs = torch.zeros_like(noise[:, 0])
    state = policy.generator.encode(contexts)
    nodes, previous = roots(tokens), torch.full_like(rng_keys, START)

    for depth in range(length):
        state, decoded = state.step(previous)
        forked = forked_by(depth, len(rollouts), stride)
        drawing = nodes[:, :forked]
        # With merging, only branches that still have a node draw; without, all of them do.
        live = (drawing >= 0).flatten().nonzero()[:, 0] if hardware.merge else slice(None)
        draws = output.draw(
            decoded, previous, drawing.flatten()[live], noise[:, :forked, depth].flatten()[live]
        )
        drawn = _spread(draws.tokens, live, drawing.shape)
        log_probs[:, depth] = _spread(draws.log_probs, live, drawing.shape)[:, 0]
        tokens[:, :, depth] = drawn[:, :1] if endings is None else endings[:, depth, None]
        tokens[:, 1:forked, depth] = drawn[:, 1:]

        level = advance_trie(nodes, tokens[:, :, depth], forked, hardware.merge)
        if len(level.tokens) == 0 or depth == length - 1:
            break
        state, nodes, previous = state.select(level.parents), level.nodes, level.tokens

    tokens = pad_after_end(tokens)
    return Branches(tokens, log_probs * (tokens[:, 0] != PAD))


def _spread(values: Tensor, live: Tensor | slice, shape: torch.Size) -> Tensor:
    """`values` back in their places, with 0 (which is PAD) for the branches that did not draw."""
    if isinstance(live, slice):
        return values.view(shape)
    return values.new_zeros(shape.numel()).index_copy_(0, live, values).view(shape)


def token_rewards(scores: Tensor, endings: Tensor, stride: int = 1) -> Tensor:
    """Each token's reward: the mean score of the M completions from the first fork after it.

    `scores` is [B, P] and `endings` [B, T]. Tokens that no fork follows get the ending's own
    score, and padding gets 0.
    """
    (rows, length), values = endings.shape, scores[:, :1]
    if scores.shape[1] > 1:
        completions = scores[:, 1:].view(rows, forks_in(length, stride), -1).mean(2)
        values = torch.cat([completions, values], dim=1).repeat_interleave(stride, dim=1)
    return values[:, :length] * (endings != PAD)
