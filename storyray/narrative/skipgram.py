"""SkipGram over events (section 3.1): it embeds an event so as to predict its neighbours."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.models.randomness import dropout

THEME_WIDTH = 8

_PLACE_FREQUENCIES = 2
_THEME_SCALE, _PLACE_SCALE, _IDENTITY_SCALE = 5, 6, 8  # inverse temperatures
_MAX_COSINE = 0.3  # the cosine that two events of one story should stay under


@dataclass(frozen=True)
class TermBatch:
    """Sentences as padded rows of term ids, the input of `F.embedding_bag`."""

    terms: Tensor  # [N, W]
    weights: Tensor  # [N, W], 0 for padding

    def __getitem__(self, rows: Tensor) -> "TermBatch":
        return TermBatch(self.terms[rows], self.weights[rows])


@dataclass(frozen=True)
class EventEmbedding:
    """The three slices of an event's vector. The paper's model has only the first."""

    meaning: Tensor  # [..., width], of length 1: near for events that can replace each other
    theme: Tensor  # [..., THEME_WIDTH or 0], of length 1: near for events of one kind of story
    place: Tensor  # [...]: from 0 at the start of a story to 1 at its end

    @classmethod
    def unpack(cls, vectors: Tensor, width: int) -> "EventEmbedding":
        return cls(vectors[..., :width], vectors[..., width:-1], vectors[..., -1])

    @property
    def normalized(self) -> "EventEmbedding":
        meaning, theme = F.normalize(self.meaning, dim=-1), F.normalize(self.theme, dim=-1)
        return EventEmbedding(meaning, theme, self.place)

    @property
    def packed(self) -> Tensor:
        return torch.cat([self.meaning, self.theme, self.place[..., None]], dim=-1)


@dataclass(frozen=True)
class SkipGramShape:
    terms: int
    events: int
    width: int
    whole_story: bool


@dataclass(frozen=True)
class Pairs:
    """A training batch of event ids, and of positions in their stories from 0 to 1. [B] each."""

    first: Tensor
    second: Tensor  # the event after `first`
    other: Tensor  # any other event of the same story
    first_place: Tensor
    other_place: Tensor


class SkipGram(nn.Module):
    """Embeds a sentence as a weighted sum of its terms' vectors, and predicts its neighbours.

    The paper's model has an output vector for each event and side. With `whole_story` the outputs
    come from the events' own embeddings, so that paraphrases share what they learn.
    """

    def __init__(self, shape: SkipGramShape) -> None:
        super().__init__()
        self.shape, theme = shape, THEME_WIDTH * shape.whole_story
        self.hidden = nn.Parameter(0.1 * torch.randn(shape.terms + 1, shape.width + theme + 1))
        features = shape.width + theme + 2 * _PLACE_FREQUENCIES
        outputs = (features, features) if shape.whole_story else (2, shape.events, features)
        self.output = nn.Parameter(0.1 * torch.randn(outputs))
        self.end = nn.Linear(features, 1)

    def forward(
        self, inputs: TermBatch, rng_keys: Tensor | None = None, rate: float = 0, site: int = 0
    ) -> Tensor:
        """Returns the vectors [N, D] of any sentences, seen or not."""
        weights = dropout(inputs.weights, rate, rng_keys, site)
        summed = F.embedding_bag(inputs.terms, self.hidden, per_sample_weights=weights, mode="sum")
        parts = EventEmbedding.unpack(summed + self.hidden[0], self.shape.width).normalized
        place = (parts.place + 0.5) * self.shape.whole_story
        return EventEmbedding(parts.meaning, parts.theme, place).packed

    def pmi(self, vectors: Tensor, others: Tensor, ids: Tensor, after: bool) -> Tensor:
        """Returns log p(other | event) - log p(other) [N, M], up to a constant in each row.

        `others` [M, D] are the training events `ids`, as the event just `after` or just before.
        """
        features = self._features(vectors)
        if not self.shape.whole_story:
            return features @ self.output[int(after), ids].T
        return 2 * features @ (self.output if after else self.output.T) @ self._features(others).T

    def end_logits(self, vectors: Tensor) -> Tensor:
        """Returns the logit [N] that a story ends with each event."""
        logits: Tensor = self.end(self._features(vectors).detach())[:, 0]
        return logits

    def losses(
        self, inputs: TermBatch, pairs: Pairs, keys: Tensor, rate: float
    ) -> dict[str, Tensor]:
        """Returns each loss, with in-batch negatives. `inputs` has a row for every event."""
        first, second, other, again = (
            self(inputs[events], keys, rate, site)
            for site, events in enumerate((pairs.first, pairs.second, pairs.other, pairs.first))
        )
        ends = (pairs.other_place == 1).float()
        losses = {
            "neighbour": _info_nce(self.pmi(first, second, pairs.second, after=True))
            + _info_nce(self.pmi(second, first, pairs.first, after=False)),
            "end": F.binary_cross_entropy_with_logits(self.end_logits(other), ends),
        }
        if not self.shape.whole_story:
            return losses
        views = (EventEmbedding.unpack(v, self.shape.width) for v in (first, second, other, again))
        return losses | _whole_story_losses(pairs, *views)

    def _features(self, vectors: Tensor) -> Tensor:
        """Returns the predictors' input. Theme and place have their own losses, so are detached."""
        parts = EventEmbedding.unpack(vectors, self.shape.width)
        frequencies = torch.arange(1, _PLACE_FREQUENCIES + 1, device=vectors.device)
        angles = math.pi * parts.place.detach()[:, None] * frequencies
        return torch.cat([parts.meaning, parts.theme.detach(), angles.cos(), angles.sin()], dim=1)


def _whole_story_losses(
    pairs: Pairs,
    first: EventEmbedding,
    second: EventEmbedding,
    other: EventEmbedding,
    again: EventEmbedding,
) -> dict[str, Tensor]:
    """`again` is `first` under another dropout mask: a positive pair, as in SimCSE."""
    later = (pairs.other_place - pairs.first_place).sign()
    order = _rank_loss(later * (other.place - first.place))
    order = order + _rank_loss(second.place - first.place) / 2
    # A story repeats no event, so this pushes apart the neighbours that SkipGram would merge.
    cosines = torch.cat([(first.meaning * event.meaning).sum(1) for event in (second, other)])
    return {
        "theme": _info_nce(_THEME_SCALE * first.theme @ other.theme.T),
        "place": order + 3 * F.mse_loss(other.place, pairs.other_place),
        "identity": 3 * _info_nce(_IDENTITY_SCALE * first.meaning @ again.meaning.T)
        + F.softplus(_IDENTITY_SCALE * (cosines - _MAX_COSINE)).mean(),
    }


def _info_nce(scores: Tensor) -> Tensor:
    """The contrastive loss with in-batch negatives: each row's positive is on the diagonal."""
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def _rank_loss(advance: Tensor) -> Tensor:
    return F.softplus(-_PLACE_SCALE * advance).mean()
