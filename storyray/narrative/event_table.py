"""The events that stories are built from, with their counts and SkipGram's predictions."""

import statistics
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.narrative.skipgram import EventEmbedding, SkipGram

CHUNK_ROWS = 512  # bounds the memory of an [E, E] product
_MIN_LOGIT = -60.0  # low enough to count as zero, and short of the slow subnormal numbers


class EventTable:
    """Every event's vector [E, D], and how often the training `stories` use it.

    Training events come first. The rest, such as a user's opening sentence, have a count of 0, so
    a story can continue from them but never samples them.
    """

    @torch.no_grad()
    def __init__(self, model: SkipGram, vectors: Tensor, stories: Sequence[Sequence[int]]) -> None:
        self._model, self.vectors = model, vectors
        self.embeddings = self.unpack(vectors)
        self.end_probs = model.end_logits(vectors).sigmoid()
        self.counts = self._count([event for story in stories for event in story])
        self.opening_counts = self._count([story[0] for story in stories])
        self.median_step = 1 / statistics.median(map(len, stories))  # in place, between neighbours

    def unpack(self, vectors: Tensor) -> EventEmbedding:
        return EventEmbedding.unpack(vectors, self._model.shape.width)

    @torch.no_grad()
    def pmi(self, events: Tensor) -> Tensor:
        """Returns scores [B, E] where p(next | event) is proportional to counts * exp(score)."""
        ids = torch.arange(self._model.shape.events)
        scores = self._model.pmi(self.vectors[events], self.vectors[ids], ids, after=True)
        return F.pad(scores, (0, len(self.vectors) - len(ids)))

    def expected_next(self, events: Tensor, mode: str = "mean") -> Tensor:
        """Returns the "mean" or the "likeliest" vector [N, D] of what follows each of `events`."""
        rows = []
        for chunk in events.split(CHUNK_ROWS):
            weights = sampling_weights(self.pmi(chunk), self.counts.expand(len(chunk), -1))
            weights[torch.arange(len(chunk)), chunk] *= 1e-6  # an event does not follow itself
            if mode == "mean":
                rows.append(F.normalize(weights, 1) @ self.vectors)
            else:
                rows.append(self.vectors[weights.argmax(1)])
        return self.unpack(torch.cat(rows)).normalized.packed

    def _count(self, events: list[int]) -> Tensor:
        return torch.tensor(events).bincount(minlength=len(self.vectors)).float()


def sampling_weights(logits: Tensor, counts: Tensor) -> Tensor:
    """Returns counts * exp(logits) [B, E], scaled in each row so that nothing overflows."""
    masked = logits.masked_fill(counts == 0, torch.finfo(logits.dtype).min)
    return counts * (masked - masked.amax(1, keepdim=True)).clamp_(min=_MIN_LOGIT).exp_()
