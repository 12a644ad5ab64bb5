"""How much a story is like one that a person wrote and no model saw. It needs no labels."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from storyray.data.anthology import Anthology
from storyray.data.tokenizer import words_of
from storyray.evaluation.estimates import Estimate

Stories = Sequence[Sequence[str]]

_DEALT_AT_ONCE = 1000


def fit_tfidf(sentences: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=words_of, dtype=np.float32).fit(sentences)


class Resemblance:
    """ROUGE-L over events, where two events match by their TF-IDF cosine.

    It falls for events out of order, off the topic, repeated, too few or too many, and owes nothing
    to a learned embedding or a reward. Stories are dealt evenly among the references, and one that
    was told before counts as 0, so that it does not pay to tell one kind of story again and again.
    """

    def __init__(self, anthology: Anthology) -> None:
        self._tfidf = fit_tfidf(anthology.training_events)

    def __call__(self, stories: Stories, references: Stories) -> Estimate:
        """Under the even deal that matches them best."""
        from scipy.optimize import linear_sum_assignment

        table, scores = self._table(stories, references), np.zeros(len(stories))
        hands = math.ceil(len(stories) / _DEALT_AT_ONCE)
        for rows in (np.arange(hand, len(stories), hands) for hand in range(hands)):
            seats = np.tile(table[rows], math.ceil(len(rows) / len(references)))
            scores[rows] = seats[linear_sum_assignment(seats, maximize=True)]
        return Estimate.mean(scores * first_tellings(stories))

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


def first_tellings(stories: Stories) -> list[bool]:
    first = {tuple(story): place for place, story in reversed(list(enumerate(stories)))}
    return [first[tuple(story)] == place for place, story in enumerate(stories)]
