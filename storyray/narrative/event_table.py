"""The events that stories are made of, with what SkipGram expects after each."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.narrative.skipgram import EventEmbedding, SkipGram

_ROWS_AT_ONCE = 512
_NEGLIGIBLE = -60.0  # far enough to be nothing, and short of the slow subnormal numbers


@dataclass(frozen=True)
class EventTable:
    """The first events are those that SkipGram was trained on. The others can be followed, as a
    user's opening sentence is, but have a count of 0 and are never chosen."""

    skipgram: SkipGram
    vectors: Tensor  # [E, D]
    counts: Tensor  # [E], of times told
    openings: Tensor  # [E], of times told first
    step: float
    """The advance in place from one event to the next, in a story of median length."""

    @classmethod
    def of(
        cls, skipgram: SkipGram, vectors: Tensor, stories: Sequence[Sequence[int]]
    ) -> "EventTable":
        told, first = [e for story in stories for e in story], [story[0] for story in stories]
        counts, openings = (
            torch.tensor(events).bincount(minlength=len(vectors)).float()
            for events in (told, first)
        )
        return cls(skipgram, vectors, counts, openings, 1 / statistics.median(map(len, stories)))

    def split(self, vectors: Tensor) -> EventEmbedding:
        return EventEmbedding.of(vectors, self.skipgram.shape.width)

    @cached_property
    def parts(self) -> EventEmbedding:
        return self.split(self.vectors)

    @cached_property
    @torch.no_grad()
    def ends(self) -> Tensor:
        """[E]: the probability that a story ends with each."""
        return self.skipgram.end_logits(self.vectors).sigmoid()

    @torch.no_grad()
    def affinity(self, events: Tensor) -> Tensor:
        """[B, E]: times `counts`, its exponent is proportional to p(next | event)."""
        known = torch.arange(self.skipgram.shape.events)
        scores = self.skipgram.affinity(
            self.vectors[events], self.vectors[known], known, after=True
        )
        return F.pad(scores, (0, len(self.vectors) - len(known)))

    def expected(self, how: str, after: Tensor) -> Tensor:
        """[N, D]: the `mean` or the `likeliest` of the events that may follow each of `after`."""
        rows = []
        for events in after.split(_ROWS_AT_ONCE):
            odds = weigh(self.affinity(events), self.counts.expand(len(events), -1))
            odds[torch.arange(len(events)), events] *= 1e-6  # an event is not its own sequel
            mean = how == "mean"
            rows.append(
                F.normalize(odds, 1) @ self.vectors if mean else self.vectors[odds.argmax(1)]
            )
        return self.split(torch.cat(rows)).unit.joined


def weigh(logits: Tensor, counts: Tensor) -> Tensor:
    """counts * exp(logits), scaled in each row so that nothing overflows. [B, E]."""
    offered = logits.masked_fill(counts == 0, torch.finfo(logits.dtype).min)
    return counts * (offered - offered.amax(1, keepdim=True)).clamp_(min=_NEGLIGIBLE).exp_()
