"""Samples tokens from logits by inverse CDF.

`torch.multinomial` makes a random number for every logit. An inverse CDF needs only one for each
sample. It works in two levels (a block of the vocabulary, then a token in that block), so that its
cumulative sums have a few hundred terms and not V.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.models.hardware import LOG2_E

BLOCK = 128


@dataclass(frozen=True)
class SampledTokens:
    tokens: Tensor  # [samples]
    log_probs: Tensor  # [samples]


def inverse_cdf(logits: Tensor, rows: Tensor, uniforms: Tensor) -> SampledTokens:
    """Samples a token for each of `uniforms`, from the softmax of its row of `logits` [N, V].

    Many samples may name the same row. V must be a multiple of BLOCK. `logits` is overwritten.
    """
    shift = logits.amax(1, keepdim=True).float() * -LOG2_E
    mass = logits.float()
    mass = torch.add(shift, mass, alpha=LOG2_E, out=mass).exp2_().view(len(logits), -1, BLOCK)
    sums = mass.sum(2).index_select(0, rows)
    block, rest = _invert(sums, uniforms)
    block_mass = mass.flatten(0, 1).index_select(0, rows * mass.shape[1] + block)
    offset, _ = _invert(block_mass, rest)
    probs = block_mass.gather(1, offset[:, None])[:, 0] / sums.sum(1)
    return SampledTokens(block * BLOCK + offset, probs.log())


def truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keeps the `top_k` likeliest tokens, and of those the fewest whose mass reaches `top_p`."""
    values, tokens = logits.float().topk(min(top_k or logits.shape[1], logits.shape[1]))
    probs = values.softmax(1)
    values = values.masked_fill(probs.cumsum(1) - probs >= top_p, -torch.inf)
    return values.new_full(logits.shape, -torch.inf).scatter_(1, tokens, values)


def _invert(mass: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the entry in which each uniform falls, and how far into it, as a new uniform."""
    # A GPU's parallel sum can creep upwards across an empty entry. Zeroed, it is never chosen.
    cdf = mass.cumsum(1).mul_(mass.sign())
    target = uniforms[:, None].clamp(0, 1 - 2**-23) * cdf.amax(1, keepdim=True)
    entry = (cdf > target).max(1, keepdim=True).indices
    rest = 1 - (cdf.gather(1, entry) - target) / mass.gather(1, entry)
    return entry[:, 0], rest[:, 0]
