"""A sampled softmax for MLE, where the logits of rare tokens would be most of the arithmetic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.models.randomness import uniforms

_SIZE_MULTIPLE = 128  # so that steps fall into few shapes


@dataclass(frozen=True)
class SampledVocab:
    """A sample of the vocabulary that gives an unbiased estimate of a softmax's denominator."""

    tokens: Tensor  # [K], ascending
    corrections: Tensor  # [K], minus the log of each token's probability of being sampled

    @classmethod
    def draw(cls, needed: Tensor, counts: Tensor, more: int, key: Tensor) -> "SampledVocab | None":
        """Returns the `needed` tokens and at least `more` others, or None if that is all of them.

        This is priority sampling (Duffield, Lund and Thorup 2007), by the tokens' `counts` [V].
        """
        weights = (counts + 1.0).index_fill(0, needed, torch.inf)
        size = int(weights.isinf().sum()) + more
        size += -size % _SIZE_MULTIPLE
        if size >= len(counts):
            return None
        priorities = (weights / (1 - uniforms(key, torch.arange(len(counts)))[0])).topk(size + 1)
        tokens = priorities.indices[:-1].sort().values
        return cls(tokens, -(weights[tokens] / priorities.values[-1]).clamp(max=1).log())

    def indices(self, vocabulary: int) -> Tensor:
        """Returns a table [V] of each sampled token's index in `tokens`."""
        order = torch.arange(len(self.tokens), device=self.tokens.device)
        return order.new_zeros(vocabulary).index_copy_(0, self.tokens, order)

    def to(self, device: torch.device) -> "SampledVocab":
        return SampledVocab(self.tokens.to(device), self.corrections.to(device))
