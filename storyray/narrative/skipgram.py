"""SkipGram over events (section 3.1): an event's embedding is what predicts its neighbours."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.models.randomness import dropout

THEME_WIDTH = 8

_PLACE_WAVES = 2
_THEME_SHARPNESS, _PLACE_SHARPNESS, _SELF_SHARPNESS = 5, 6, 8
_DISTINCT = 0.3  # the cosine that two events of one story should stay under


@dataclass(frozen=True)
class TermBags:
    terms: Tensor  # [N, W]
    weights: Tensor  # [N, W], 0 for padding

    def __getitem__(self, rows: Tensor) -> "TermBags":
        return TermBags(self.terms[rows], self.weights[rows])


@dataclass(frozen=True)
class EventEmbedding:
    """An event's vector is these three side by side. The paper's model has only the first."""

    meaning: Tensor  # [..., width], of length 1: near for events that can replace each other
    theme: Tensor  # [..., THEME_WIDTH or 0], of length 1: near for events of one kind of story
    place: Tensor  # [...]: from 0 at the start of a story to 1 at its end

    @classmethod
    def of(cls, vectors: Tensor, width: int) -> "EventEmbedding":
        return cls(vectors[..., :width], vectors[..., width:-1], vectors[..., -1])

    @property
    def unit(self) -> "EventEmbedding":
        return EventEmbedding(
            F.normalize(self.meaning, dim=-1), F.normalize(self.theme, dim=-1), self.place
        )

    @property
    def joined(self) -> Tensor:
        return torch.cat([self.meaning, self.theme, self.place[..., None]], dim=-1)


@dataclass(frozen=True)
class SkipGramShape:
    terms: int
    events: int
    width: int
    whole_story: bool


@dataclass(frozen=True)
class Pairs:
    """Events by number, [B] each."""

    first: Tensor
    second: Tensor
    """The event after `first`."""
    mate: Tensor
    """Any other event of the same story."""
    first_place: Tensor
    mate_place: Tensor
    """Positions in that story, from 0 to 1."""


class SkipGram(nn.Module):
    """The paper's model has an output vector for each event and side. With `whole_story` the
    outputs come from the events' own embeddings, so that paraphrases share what they learn."""

    def __init__(self, shape: SkipGramShape) -> None:
        super().__init__()
        self.shape, theme = shape, THEME_WIDTH * shape.whole_story
        self.hidden = nn.Parameter(0.1 * torch.randn(shape.terms + 1, shape.width + theme + 1))
        cues = shape.width + theme + 2 * _PLACE_WAVES
        outputs = (cues, cues) if shape.whole_story else (2, shape.events, cues)
        self.output = nn.Parameter(0.1 * torch.randn(outputs))
        self.end = nn.Linear(cues, 1)

    def forward(
        self, bags: TermBags, rng_keys: Tensor | None = None, rate: float = 0, site: int = 0
    ) -> Tensor:
        """[N, D]: the embedding of any sentence, seen or not."""
        weights = dropout(bags.weights, rate, rng_keys, site)
        summed = F.embedding_bag(bags.terms, self.hidden, per_sample_weights=weights, mode="sum")
        parts = EventEmbedding.of(summed + self.hidden[0], self.shape.width).unit
        place = (parts.place + 0.5) * self.shape.whole_story
        return EventEmbedding(parts.meaning, parts.theme, place).joined

    def affinity(self, vectors: Tensor, others: Tensor, numbers: Tensor, after: bool) -> Tensor:
        """[N, M]: log p(other | event) - log p(other), up to a constant in each row, of the other
        coming just `after` or just before. `others` [M, D] are the training events `numbers`."""
        cues = self._cues(vectors)
        if not self.shape.whole_story:
            return cues @ self.output[int(after), numbers].T
        return 2 * cues @ (self.output if after else self.output.T) @ self._cues(others).T

    def end_logits(self, vectors: Tensor) -> Tensor:
        """[N]: that a story ends with the event."""
        logits: Tensor = self.end(self._cues(vectors).detach())[:, 0]
        return logits

    def losses(
        self, bags: TermBags, pairs: Pairs, rng_keys: Tensor, rate: float
    ) -> dict[str, Tensor]:
        """`bags` are those of all events. The rest of the batch stands for the softmax's others."""
        first, second, mate, again = (
            self(bags[events], rng_keys, rate, site)
            for site, events in enumerate((pairs.first, pairs.second, pairs.mate, pairs.first))
        )
        ends = (pairs.mate_place == 1).float()
        losses = {
            "neighbour": _matching(self.affinity(first, second, pairs.second, after=True))
            + _matching(self.affinity(second, first, pairs.first, after=False)),
            "end": F.binary_cross_entropy_with_logits(self.end_logits(mate), ends),
        }
        if not self.shape.whole_story:
            return losses
        views = (EventEmbedding.of(each, self.shape.width) for each in (first, second, mate, again))
        return losses | _whole_story_losses(pairs, *views)

    def _cues(self, vectors: Tensor) -> Tensor:
        """Theme and place have losses of their own, and leave the meaning free for the rest."""
        parts = EventEmbedding.of(vectors, self.shape.width)
        waves = torch.arange(1, _PLACE_WAVES + 1, device=vectors.device)
        angles = math.pi * parts.place.detach()[:, None] * waves
        return torch.cat([parts.meaning, parts.theme.detach(), angles.cos(), angles.sin()], dim=1)


def _whole_story_losses(
    pairs: Pairs,
    first: EventEmbedding,
    second: EventEmbedding,
    mate: EventEmbedding,
    again: EventEmbedding,
) -> dict[str, Tensor]:
    later = (pairs.mate_place - pairs.first_place).sign()
    ranking = (
        _in_order(later * (mate.place - first.place)) + _in_order(second.place - first.place) / 2
    )
    # A story tells no event twice, which sets apart the neighbours that SkipGram would merge.
    likeness = torch.cat([(first.meaning * other.meaning).sum(1) for other in (second, mate)])
    return {
        "theme": _matching(_THEME_SHARPNESS * first.theme @ mate.theme.T),
        "place": ranking + 3 * F.mse_loss(mate.place, pairs.mate_place),
        "identity": 3 * _matching(_SELF_SHARPNESS * first.meaning @ again.meaning.T)
        + F.softplus(_SELF_SHARPNESS * (likeness - _DISTINCT)).mean(),
    }


def _matching(scores: Tensor) -> Tensor:
    """The loss of picking out each row's own column."""
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def _in_order(advance: Tensor) -> Tensor:
    return F.softplus(-_PLACE_SHARPNESS * advance).mean()
