"""Events as vectors: what SkipGram makes of a sentence, and what its stories add to that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.tokenizer import words_of
from storyray.narrative.corpus import EventCorpus
from storyray.narrative.features import Features
from storyray.narrative.skipgram import EventEmbedding, SkipGram

_OWN_POSITION = 0.3  # in an event's place, against the place that its wording suggests
_LIKE_STORIES, _THEME_IN_LIKENESS = 12, 0.3
_NEIGHBOUR_SHARPNESS = 20
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class EventSpace:
    features: Features
    skipgram: SkipGram
    sentences: Sequence[str]
    """An anthology's events."""
    worded: Tensor  # [training events, D], from the wording alone
    vectors: Tensor  # [E, D]

    @classmethod
    def of(
        cls, features: Features, skipgram: SkipGram, worded: Tensor, told: EventCorpus
    ) -> "EventSpace":
        """`worded` is SkipGram's output for each of the anthology's events."""
        training, held_out = worded[: skipgram.shape.events], worded[skipgram.shape.events :]
        whole = skipgram.shape.whole_story
        known = (
            _situate(EventEmbedding.of(training, skipgram.shape.width), told).joined
            if whole
            else training
        )
        space = cls(features, skipgram, told.training_events, training, known)
        vectors = torch.cat([known, space._by_neighbours(held_out)])
        return cls(features, skipgram, told.events, training, vectors)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {sentence: number for number, sentence in enumerate(self.sentences)}

    @torch.no_grad()
    def including(self, sentences: Sequence[str]) -> "EventSpace":
        """With a vector and a number for each of `sentences`, seen or not."""
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in self.numbers]
        if not new:
            return self
        vectors = torch.cat(
            [self.vectors, self._by_neighbours(self.skipgram(self.features.bags(new)))]
        )
        return EventSpace(
            self.features, self.skipgram, [*self.sentences, *new], self.worded, vectors
        )

    def embed(self, sentences: Sequence[str]) -> EventEmbedding:
        space = self.including(sentences)
        rows = space.vectors[[space.numbers[sentence] for sentence in sentences]]
        return EventEmbedding.of(rows, self.skipgram.shape.width)

    def _by_neighbours(self, worded: Tensor) -> Tensor:
        """A sentence with no story of its own takes the theme and place of those worded like it."""
        width, known = self.skipgram.shape.width, self.vectors[: len(self.worded)]
        averages = [
            (_NEIGHBOUR_SHARPNESS * rows[:, :-1] @ self.worded[:, :-1].T).softmax(1) @ known
            for rows in worded.split(_ROWS_AT_ONCE)
        ]
        near = EventEmbedding.of(torch.cat(averages), width).unit
        return EventEmbedding(worded[:, :width], near.theme, near.place.clamp(0, 1)).joined


def _situate(worded: EventEmbedding, told: EventCorpus) -> EventEmbedding:
    """Wording alone cannot say where "John smiled" belongs, but the stories that told it can.

    An event's theme is its stories'. Its place is the one that its wording suggests, once made to
    rise through each story. Places are then spread evenly, so that a stride is the same anywhere.
    """
    from scipy.optimize import isotonic_regression
    from scipy.stats import rankdata

    stories = told.numbered(told.part("training"))
    own_themes = F.normalize(torch.stack([worded.theme[story].mean(0) for story in stories]))
    themes, places = torch.zeros_like(worded.theme), np.zeros(len(worded.place))
    for story, theme in zip(stories, _shared(own_themes, told), strict=True):
        themes.index_add_(0, torch.tensor(story), theme.expand(len(story), -1))
        rising = isotonic_regression(worded.place[story].numpy()).x
        own = np.linspace(0, 1, len(story))
        np.add.at(places, story, (1 - _OWN_POSITION) * rising + _OWN_POSITION * own)
    every = np.concatenate(stories)
    places /= np.bincount(every)
    places[every] = (rankdata(places[every]) - 0.5) / len(every)
    return EventEmbedding(worded.meaning, F.normalize(themes), torch.from_numpy(places).float())


def _shared(themes: Tensor, told: EventCorpus) -> Tensor:
    """Each story's theme, averaged twice over the stories most like it in words and in theme.

    A theme that told one story from its like would hold the agent to that story's events.
    """
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.neighbors import NearestNeighbors

    # Counting a word once, or a small topic would dissolve into any that has the same cast.
    words = TfidfVectorizer(analyzer=words_of, binary=True)
    texts = words.fit_transform(map(" ".join, told.part("training")))
    stories = hstack([texts, _THEME_IN_LIKENESS**0.5 * themes.numpy()], format="csr")
    search = NearestNeighbors(n_neighbors=min(_LIKE_STORIES, len(themes)), metric="cosine")
    alike = search.fit(stories).kneighbors(stories, return_distance=False)
    return F.normalize(themes[alike].mean(1)[alike].mean(1))
