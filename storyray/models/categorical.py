"""Drawing tokens from logits.

`torch.multinomial` makes a random number for every entry of every row. An inverse CDF needs one
for each draw, and in two levels (a block of the vocabulary, then a token in it) it accumulates a
few hundred numbers and not V.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.models.hardware import LOG2_E

BLOCK = 128


@dataclass(frozen=True)
class SampledTokens:
    tokens: Tensor  # [draws]
    log_probs: Tensor  # [draws]


def inverse_cdf(logits: Tensor, rows: Tensor, uniforms: Tensor) -> SampledTokens:
    """One token for each of `uniforms`, from the softmax of its row of `logits` [N, V].

    Many draws may name the same row. V must be a multiple of BLOCK. `logits` is overwritten.
    """
    shift = logits.amax(1, keepdim=True).float() * -LOG2_E
    mass = logits.float()
    mass = torch.add(shift, mass, alpha=LOG2_E, out=mass).exp2_().view(len(logits), -1, BLOCK)
    sums = mass.sum(2).index_select(0, rows)
    block, rest = _invert(sums, uniforms)
    inside = mass.flatten(0, 1).index_select(0, rows * mass.shape[1] + block)
    offset, _ = _invert(inside, rest)
    chances = inside.gather(1, offset[:, None])[:, 0] / sums.sum(1)
    return SampledTokens(block * BLOCK + offset, chances.log())


def truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keeps the `top_k` likeliest tokens, and of those the fewest whose share reaches `top_p`."""
    values, tokens = logits.float().topk(min(top_k or logits.shape[1], logits.shape[1]))
    shares = values.softmax(1)
    values = values.masked_fill(shares.cumsum(1) - shares >= top_p, -torch.inf)
    return values.new_full(logits.shape, -torch.inf).scatter_(1, tokens, values)


def _invert(mass: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each uniform falls, and how far into it, as a new uniform."""
    # A GPU's parallel sum can creep upwards across an empty entry; blanked, it is never chosen.
    reached = mass.cumsum(1).mul_(mass.sign())
    target = uniforms[:, None].clamp(0, 1 - 2**-23) * reached.amax(1, keepdim=True)
    entry = (reached > target).max(1, keepdim=True).indices
    rest = 1 - (reached.gather(1, entry) - target) / mass.gather(1, entry)
    return entry[:, 0], rest[:, 0]
