"""The final event embeddings: SkipGram's, with theme and place refined by the training stories."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.tokenizer import words_of
from storyray.narrative.corpus import EventCorpus
from storyray.narrative.event_table import CHUNK_ROWS
from storyray.narrative.features import Features
from storyray.narrative.skipgram import EventEmbedding, SkipGram

_POSITION_WEIGHT = 0.3  # of an event's actual position, against the place that SkipGram predicts
_SIMILAR_STORIES, _THEME_WEIGHT = 12, 0.3
_NEIGHBOUR_LOGIT_SCALE = 20


@dataclass(frozen=True)
class EventSpace:
    """A vector for each of `sentences`, and the model that embeds any other sentence."""

    features: Features
    skipgram: SkipGram
    sentences: Sequence[str]
    raw_vectors: Tensor  # [training events, D]: SkipGram's output, from the text alone
    vectors: Tensor  # [E, D]

    @classmethod
    def build(
        cls, features: Features, skipgram: SkipGram, raw_vectors: Tensor, corpus: EventCorpus
    ) -> "EventSpace":
        """Builds the space from SkipGram's output for each of the corpus's events."""
        shape = skipgram.shape
        training, held_out = raw_vectors[: shape.events], raw_vectors[shape.events :]
        space = cls(features, skipgram, corpus.training_events, training, training)
        if shape.whole_story:
            refined = _refine(EventEmbedding.unpack(training, shape.width), corpus)
            space = replace(space, vectors=refined.packed)
        return space._extend(corpus.events[shape.events :], held_out)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {sentence: index for index, sentence in enumerate(self.sentences)}

    @torch.no_grad()
    def including(self, sentences: Sequence[str]) -> "EventSpace":
        """Returns a space that also has an id and a vector for each of `sentences`."""
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in self.ids]
        return self._extend(new, self.skipgram(self.features.encode(new))) if new else self

    def embed(self, sentences: Sequence[str]) -> EventEmbedding:
        space = self.including(sentences)
        rows = space.vectors[[space.ids[sentence] for sentence in sentences]]
        return EventEmbedding.unpack(rows, self.skipgram.shape.width)

    def _extend(self, sentences: Sequence[str], raw_vectors: Tensor) -> "EventSpace":
        """Adds unseen sentences, which take the theme and place of similar training events."""
        width, training = self.skipgram.shape.width, self.vectors[: len(self.raw_vectors)]
        averages = [
            (_NEIGHBOUR_LOGIT_SCALE * rows[:, :-1] @ self.raw_vectors[:, :-1].T).softmax(1)
            @ training
            for rows in raw_vectors.split(CHUNK_ROWS)
        ]
        average = EventEmbedding.unpack(torch.cat(averages), width).normalized
        new = EventEmbedding(raw_vectors[:, :width], average.theme, average.place.clamp(0, 1))
        vectors = torch.cat([self.vectors, new.packed])
        return replace(self, sentences=[*self.sentences, *sentences], vectors=vectors)


def _refine(raw: EventEmbedding, corpus: EventCorpus) -> EventEmbedding:
    """Refines theme and place by each event's stories, as text alone cannot place "John smiled".

    An event takes its stories' theme. Its predicted place is made to rise through each story, and
    places are then rank-normalised, so that a stride is the same anywhere.
    """
    from scipy.optimize import isotonic_regression
    from scipy.stats import rankdata

    stories = corpus.encode(corpus.split("training"))
    story_themes = F.normalize(torch.stack([raw.theme[story].mean(0) for story in stories]))
    themes, places = torch.zeros_like(raw.theme), np.zeros(len(raw.place))
    for story, theme in zip(stories, _smooth(story_themes, corpus), strict=True):
        themes.index_add_(0, torch.tensor(story), theme.expand(len(story), -1))
        rising = isotonic_regression(raw.place[story].numpy()).x
        positions = np.linspace(0, 1, len(story))
        np.add.at(places, story, (1 - _POSITION_WEIGHT) * rising + _POSITION_WEIGHT * positions)
    events = np.concatenate(stories)
    places /= np.bincount(events)
    places[events] = (rankdata(places[events]) - 0.5) / len(events)
    return EventEmbedding(raw.meaning, F.normalize(themes), torch.from_numpy(places).float())


def _smooth(themes: Tensor, corpus: EventCorpus) -> Tensor:
    """Averages each story's theme twice over its nearest neighbours in words and in theme.

    A theme that identified a single story would hold the agent to that story's events.
    """
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.neighbors import NearestNeighbors

    # Counts are binary, or a small topic would dissolve into any other with the same characters.
    tfidf = TfidfVectorizer(analyzer=words_of, binary=True)
    texts = tfidf.fit_transform(map(" ".join, corpus.split("training")))
    stories = hstack([texts, _THEME_WEIGHT**0.5 * themes.numpy()], format="csr")
    search = NearestNeighbors(n_neighbors=min(_SIMILAR_STORIES, len(themes)), metric="cosine")
    neighbours = search.fit(stories).kneighbors(stories, return_distance=False)
    return F.normalize(themes[neighbours].mean(1)[neighbours].mean(1))
