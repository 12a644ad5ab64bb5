"""Count-based word vectors from the training stories. They depend on no trained model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from storyray.data.tokenizer import words_of

Vectors = NDArray[np.float32]

_MAX_STORIES, _MAX_WORDS = 80_000, 8000  # which bound the time and the memory
_TOPICS, _POSITIONS = 50, 5
_POSITION_WEIGHT = 0.5
_PRIOR_COUNT = 20  # a rarer word is smoothed towards the overall distribution


@dataclass(frozen=True)
class WordSpace:
    """Word vectors that encode which contexts a word ends, and where in stories it occurs."""

    words: list[str]
    vectors: Vectors  # [words, D]
    name = "word vectors learned from the training stories"

    @classmethod
    def learn(cls, stories: Iterable[Sequence[str]]) -> "WordSpace":
        from sklearn.feature_extraction.text import CountVectorizer

        sizes: list[int] = []

        def sentences() -> Iterable[str]:
            for story in islice(stories, _MAX_STORIES):
                sizes.append(len(story))
                yield from story

        counter = CountVectorizer(
            analyzer=words_of, binary=True, max_features=_MAX_WORDS, dtype=np.float32
        )
        occurrences = counter.fit_transform(sentences())  # [sentences, words]
        story = np.repeat(np.arange(len(sizes)), sizes)
        left = np.cumsum(sizes)[story] - 1 - np.arange(len(story))  # sentences still to come
        contexts = _sum_by_group(occurrences[left > 0], story[left > 0], len(sizes)).sign()
        position = (_POSITIONS - 1) * left // (np.array(sizes)[story] - 1)
        counts = _sum_by_group(occurrences, position, _POSITIONS).toarray().T
        frequencies = counts.sum(1, keepdims=True) / counts.sum()
        topics = _topics(occurrences[left == 0].T @ contexts, frequencies)
        positions = _rescale(_position_log_ratios(counts), frequencies)
        parts = [_rescale(topics, frequencies), _POSITION_WEIGHT * positions]
        return cls(counter.get_feature_names_out().tolist(), np.hstack(parts, dtype=np.float32))

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Returns the sum of each text's word vectors, as [N, D]."""
        known = self._word_ids
        rows = ([known[word] for word in words_of(text) if word in known] for text in texts)
        return np.stack([self.vectors[row].sum(0) for row in rows])

    def finality(self, texts: Sequence[str]) -> Vectors:
        """Returns how strongly each text's words tend to occur at the ends of stories, as [N]."""
        return self.embed(texts)[:, -_POSITIONS]

    @cached_property
    def _word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}


def _sum_by_group(rows: Any, groups: NDArray[np.int64], count: int) -> Any:
    from scipy.sparse import csr_matrix

    members = (np.ones(len(groups), np.float32), (groups, np.arange(len(groups))))
    return csr_matrix(members, shape=(count, len(groups))) @ rows


def _topics(cooccurrences: Any, frequencies: Vectors) -> Vectors:
    """Factorises counts [ending word, context word] by positive PMI and SVD (Levy et al. 2015)."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    pairs = cooccurrences.tocoo()
    rows, columns = np.asarray(pairs.sum(1))[:, 0], np.asarray(pairs.sum(0))[0] ** 0.75
    pairs.data = np.log(pairs.data * columns.sum() / rows[pairs.row] / columns[pairs.col]).clip(0)
    directions, sizes, _ = randomized_svd(pairs.tocsr(), _TOPICS, n_iter=4, random_state=0)
    ends = rows[:, None] > 0
    vectors = normalize(directions * np.sqrt(sizes)) * ends
    centred: Vectors = (vectors - (vectors * frequencies).sum(0)) * ends
    return centred


def _position_log_ratios(counts: Vectors) -> Vectors:
    """Returns log p(position | word) - log p(position), smoothed, from counts [word, position]."""
    usual = (counts.sum(0) + 1) / (counts.sum() + _POSITIONS)
    own = (counts + _PRIOR_COUNT * usual) / (counts.sum(1, keepdims=True) + _PRIOR_COUNT)
    log_ratios: Vectors = np.log(own / usual) * counts.any(0)
    return log_ratios


def _rescale(vectors: Vectors, frequencies: Vectors) -> Vectors:
    """Scales the vectors so that a word of running text has a mean squared length of 1."""
    rescaled: Vectors = vectors / np.sqrt((frequencies * vectors**2).sum()).clip(min=1e-12)
    return rescaled
