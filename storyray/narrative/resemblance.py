"""Scores stories by their resemblance to held-out human stories. It needs no labels."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from storyray.data.tokenizer import words_of
from storyray.evaluation.estimates import UNIT, Estimate
from storyray.narrative.corpus import EventCorpus, Stories

_MAX_ASSIGNMENT = 1000  # stories in one assignment problem, whose cost is cubic


def fit_tfidf(sentences: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=words_of, dtype=np.float32).fit(sentences)


class Resemblance:
    """ROUGE-L over events, where two events match by their TF-IDF cosine.

    It falls for events out of order, off the topic, repeated, too few or too many, and owes nothing
    to a learned embedding or a reward. A duplicate scores 0, and so does a copy of a training
    story, so that neither a constant narrator nor a copier can win.
    """

    def __init__(self, corpus: EventCorpus) -> None:
        self._tfidf = fit_tfidf(corpus.training_events)
        self._occurrences: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, story in enumerate(corpus.split("training")):
            for position, text in enumerate(story):
                self._occurrences[text].append((index, position))

    def __call__(
        self, stories: Stories, references: Stories, penalize_copies: bool = True
    ) -> Estimate:
        """Returns the mean score under a balanced optimal assignment of stories to references."""
        from scipy.optimize import linear_sum_assignment

        pairwise, scores = self._rouge_l(stories, references), np.zeros(len(stories))
        chunks = math.ceil(len(stories) / _MAX_ASSIGNMENT)
        for chunk in range(chunks):
            rows = pairwise[chunk::chunks]
            tiled = np.tile(rows, math.ceil(len(rows) / len(references)))
            scores[chunk::chunks] = tiled[linear_sum_assignment(tiled, maximize=True)]
        if penalize_copies:  # up to half of a story may be copied at no cost
            scores *= [min(1, 2 * (1 - self._copied_share(story))) for story in stories]
        return Estimate.mean(scores * is_first_occurrence(stories), UNIT)

    def _copied_share(self, story: Sequence[str]) -> float:
        """Returns the share of the story that is its longest passage from one training story."""
        longest, runs = 0, dict[tuple[int, int], int]()
        for text in story:
            occurrences = self._occurrences.get(text, [])
            runs = {(n, at): runs.get((n, at - 1), 0) + 1 for n, at in occurrences}
            longest = max([longest, *runs.values()])
        return longest / max(len(story), 1)

    def _rouge_l(self, stories: Stories, references: Stories) -> NDArray[np.float32]:
        """Returns the F-score of every pair [stories, references], by a weighted LCS."""
        sizes = np.array([len(story) for story in references])
        mask = np.arange(sizes.max()) < sizes[:, None]
        reference_tfidf = self._tfidf.transform(chain(*references)).T.tocsr()
        story_tfidf = self._tfidf.transform(chain(*stories))
        rows = []
        for story, end in zip(stories, accumulate(map(len, stories)), strict=True):
            matches = np.zeros((len(story), *mask.shape), np.float32)
            matches[:, mask] = (story_tfidf[end - len(story) : end] @ reference_tfidf).toarray()
            lcs = np.zeros((len(sizes), sizes.max() + 1), np.float32)
            for row in matches:
                best = np.maximum(lcs[:, 1:], lcs[:, :-1] + row)
                lcs[:, 1:] = np.maximum.accumulate(best, axis=1)
            rows.append(2 * lcs[:, -1] / (len(story) + sizes))
        return np.array(rows, np.float32)


def is_first_occurrence(stories: Stories) -> list[bool]:
    first = {tuple(story): index for index, story in reversed(list(enumerate(stories)))}
    return [first[tuple(story)] == index for index, story in enumerate(stories)]
