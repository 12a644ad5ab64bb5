"""Word vectors learned from the training stories alone, by counting. No model has a say in them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from storyray.data.tokenizer import words_of

Vectors = NDArray[np.float32]

_STORIES, _WORDS = 80_000, 8000  # which bound the time and the memory
_TOPICS, _PLACES = 50, 5
_PLACE_WEIGHT = 0.5
_PRIOR_COUNT = 20  # a rarer word is assumed to stand anywhere


@dataclass(frozen=True)
class WordSpace:
    """A word's vector says after which contexts it ends a story, and where in stories it stands."""

    words: list[str]
    vectors: Vectors  # [words, D]
    name = "word vectors learned from the training stories"

    @classmethod
    def learn(cls, stories: Iterable[Sequence[str]]) -> "WordSpace":
        from sklearn.feature_extraction.text import CountVectorizer

        sizes: list[int] = []

        def sentences() -> Iterable[str]:
            for story in islice(stories, _STORIES):
                sizes.append(len(story))
                yield from story

        counter = CountVectorizer(
            analyzer=words_of, binary=True, max_features=_WORDS, dtype=np.float32
        )
        held = counter.fit_transform(sentences())  # [sentences, words]
        story = np.repeat(np.arange(len(sizes)), sizes)
        left = np.cumsum(sizes)[story] - 1 - np.arange(len(story))  # sentences still to come
        contexts = _summed(held[left > 0], story[left > 0], len(sizes)).sign()
        place = (_PLACES - 1) * left // (np.array(sizes)[story] - 1)
        places = _summed(held, place, _PLACES).toarray().T
        shares = places.sum(1, keepdims=True) / places.sum()
        topics = _topics(held[left == 0].T @ contexts, shares)
        parts = [_levelled(topics, shares), _PLACE_WEIGHT * _levelled(_leanings(places), shares)]
        return cls(counter.get_feature_names_out().tolist(), np.hstack(parts, dtype=np.float32))

    def embed(self, texts: Sequence[str]) -> Vectors:
        """[N, D]: the sum of each text's word vectors, whose direction is that of their average."""
        known = self._numbers
        rows = ([known[word] for word in words_of(text) if word in known] for text in texts)
        return np.stack([self.vectors[row].sum(0) for row in rows])

    def finality(self, texts: Sequence[str]) -> Vectors:
        """[N]: how much each text's words lean towards the ends of stories."""
        return self.embed(texts)[:, -_PLACES]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}


def _summed(rows: Any, groups: NDArray[np.int64], count: int) -> Any:
    from scipy.sparse import csr_matrix

    members = (np.ones(len(groups), np.float32), (groups, np.arange(len(groups))))
    return csr_matrix(members, shape=(count, len(groups))) @ rows


def _topics(together: Any, shares: Vectors) -> Vectors:
    """From counts [ending's word, context's word]: positive PMI, then SVD (Levy et al. 2015)."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    pairs = together.tocoo()
    rows, columns = np.asarray(pairs.sum(1))[:, 0], np.asarray(pairs.sum(0))[0] ** 0.75
    pairs.data = np.log(pairs.data * columns.sum() / rows[pairs.row] / columns[pairs.col]).clip(0)
    directions, sizes, _ = randomized_svd(pairs.tocsr(), _TOPICS, n_iter=4, random_state=0)
    ends = rows[:, None] > 0
    vectors = normalize(directions * np.sqrt(sizes)) * ends
    centred: Vectors = (vectors - (vectors * shares).sum(0)) * ends
    return centred


def _leanings(places: Vectors) -> Vectors:
    """From counts [word, place]: the log of how much likelier than others a word is at each."""
    usual = (places.sum(0) + 1) / (places.sum() + _PLACES)
    own = (places + _PRIOR_COUNT * usual) / (places.sum(1, keepdims=True) + _PRIOR_COUNT)
    leanings: Vectors = np.log(own / usual) * places.any(0)
    return leanings


def _levelled(vectors: Vectors, shares: Vectors) -> Vectors:
    """Scaled so that a word of running text has a mean square length of 1."""
    levelled: Vectors = vectors / np.sqrt((shares * vectors**2).sum()).clip(min=1e-12)
    return levelled
