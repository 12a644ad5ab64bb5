"""A sampled softmax. Rare tokens' logits would be most of training's arithmetic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.models.randomness import uniforms

_SIZE_MULTIPLE = 128  # so that steps fall into few shapes


@dataclass(frozen=True)
class SampledVocab:
    """Tokens that stand for the whole vocabulary in a softmax's sum, which stays unbiased."""

    tokens: Tensor  # [K], ascending
    corrections: Tensor  # [K], minus the log of each one's chance of being listed

    @classmethod
    def draw(cls, needed: Tensor, counts: Tensor, more: int, key: Tensor) -> "SampledVocab | None":
        """The `needed` tokens and at least `more` others, or None if that would be all of them.

        This is priority sampling (Duffield, Lund and Thorup 2007), by the tokens' `counts` [V].
        """
        weights = (counts + 1.0).index_fill(0, needed, torch.inf)
        size = int(weights.isinf().sum()) + more
        size += -size % _SIZE_MULTIPLE
        if size >= len(counts):
            return None
        ranked = (weights / (1 - uniforms(key, torch.arange(len(counts)))[0])).topk(size + 1)
        tokens = ranked.indices[:-1].sort().values
        return cls(tokens, -(weights[tokens] / ranked.values[-1]).clamp(max=1).log())

    def places(self, vocabulary: int) -> Tensor:
        """Each listed token's place in the list, [V]."""
        order = torch.arange(len(self.tokens), device=self.tokens.device)
        return order.new_zeros(vocabulary).index_copy_(0, self.tokens, order)

    def to(self, device: torch.device) -> "SampledVocab":
        return SampledVocab(self.tokens.to(device), self.corrections.to(device))
