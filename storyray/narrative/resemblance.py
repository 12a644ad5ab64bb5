"""How much a story is like one that a person wrote and no model saw. It needs no labels."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from storyray.data.tokenizer import words_of
from storyray.evaluation.estimates import UNIT, Estimate
from storyray.narrative.corpus import EventCorpus

Stories = Sequence[Sequence[str]]

_DEALT_AT_ONCE = 1000


def fit_tfidf(sentences: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=words_of, dtype=np.float32).fit(sentences)


class Resemblance:
    """ROUGE-L over events, where two events match by their TF-IDF cosine.

    It falls for events out of order, off the topic, repeated, too few or too many, and owes nothing
    to a learned embedding or a reward. A story that was told before counts as 0, and so does a
    copy of a training story, so that neither a constant narrator nor a copier can win.
    """

    def __init__(self, corpus: EventCorpus) -> None:
        self._tfidf = fit_tfidf(corpus.training_events)
        self._places: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for number, story in enumerate(corpus.part("training")):
            for position, text in enumerate(story):
                self._places[text].append((number, position))

    def __call__(
        self, stories: Stories, references: Stories, penalize_copies: bool = True
    ) -> Estimate:
        """The mean score under a balanced optimal assignment of stories to references."""
        from scipy.optimize import linear_sum_assignment

        table, scores = self._table(stories, references), np.zeros(len(stories))
        hands = math.ceil(len(stories) / _DEALT_AT_ONCE)
        for rows in (np.arange(hand, len(stories), hands) for hand in range(hands)):
            seats = np.tile(table[rows], math.ceil(len(rows) / len(references)))
            scores[rows] = seats[linear_sum_assignment(seats, maximize=True)]
        if penalize_copies:
            scores *= [min(1, 2 * (1 - self._copied_share(story))) for story in stories]
        return Estimate.mean(scores * is_first_occurrence(stories), UNIT)

    def _copied_share(self, story: Sequence[str]) -> float:
        """The story's longest passage from one training story, as a share. Half is free."""
        longest, runs = 0, dict[tuple[int, int], int]()
        for text in story:
            places = self._places.get(text, [])
            runs = {(n, at): runs.get((n, at - 1), 0) + 1 for n, at in places}
            longest = max([longest, *runs.values()])
        return longest / max(len(story), 1)

    def _table(self, stories: Stories, references: Stories) -> NDArray[np.float32]:
        """[stories, references]."""
        sizes = np.array([len(story) for story in references])
        real = np.arange(sizes.max()) < sizes[:, None]
        theirs = self._tfidf.transform([text for story in references for text in story]).T.tocsr()
        ours = self._tfidf.transform([text for story in stories for text in story])
        rows = []
        for story, end in zip(stories, accumulate(map(len, stories)), strict=True):
            matches = np.zeros((len(story), *real.shape), np.float32)
            matches[:, real] = (ours[end - len(story) : end] @ theirs).toarray()
            aligned = np.zeros((len(sizes), sizes.max() + 1), np.float32)
            for row in matches:
                taken = np.maximum(aligned[:, 1:], aligned[:, :-1] + row)
                aligned[:, 1:] = np.maximum.accumulate(taken, axis=1)
            rows.append(2 * aligned[:, -1] / (len(story) + sizes))
        return np.array(rows, np.float32)


def is_first_occurrence(stories: Stories) -> list[bool]:
    first = {tuple(story): place for place, story in reversed(list(enumerate(stories)))}
    return [first[tuple(story)] == place for place, story in enumerate(stories)]
