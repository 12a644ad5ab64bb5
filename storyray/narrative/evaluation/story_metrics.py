"""Metrics of order, topic, novelty and repetition, for stories made of a corpus's events."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import fmean

import numpy as np

from storyray.evaluation.estimates import NON_NEGATIVE, UNIT, Estimate, Scores
from storyray.narrative.corpus import EventCorpus, Stories
from storyray.narrative.evaluation.gold import Gold
from storyray.narrative.resemblance import Resemblance, is_first_occurrence


class StoryMetrics:
    def __init__(self, corpus: EventCorpus, gold: Gold | None) -> None:
        self._gold = gold
        self._resemblance, self._test = Resemblance(corpus), corpus.split("test")
        self._sorted_test = [sorted(story) for story in self._test]
        self._adjacent = {pair for story in corpus.stories for pair in pairwise(story.sentences)}
        self._sources: dict[str, set[int]] = defaultdict(set)
        self._topics: dict[str, set[str]] = defaultdict(set)
        places = defaultdict(list)
        for index, story in enumerate(corpus.stories):
            for position, text in enumerate(story.sentences):
                self._sources[text].add(index)
                self._topics[text].add(story.topic)
                places[text].append(position / (len(story.sentences) - 1))
        self.places = {text: fmean(values) for text, values in places.items()}

    def measure(self, stories: Stories, from_corpus: bool = False) -> Scores:
        """Scores `stories`. With `from_corpus`, resemblance skips the test stories themselves."""
        topics = [self.main_topic(story) for story in stories]
        rows = list(zip(stories, (topic for topic, _ in topics), strict=True))
        unseen = [s for s in stories if not from_corpus or sorted(s) not in self._sorted_test]
        scores = {
            "place_order": _rate([self._place_order(story) for story in stories]),
            "topic": Estimate.mean([share for _, share in topics], UNIT),
            "novel": _rate([self._novel(story) for story in stories]),
            "repeats": _rate([self._repeats(*row) for row in rows]),
            "source": Estimate.mean([self._largest_source(story) for story in stories], UNIT),
            "length": Estimate.mean([len(story) for story in stories], NON_NEGATIVE),
            "distinct": Estimate.share(is_first_occurrence(stories)),
            "resemblance": self._resemblance(unseen, self._test, penalize_copies=not from_corpus),
        }
        if self._gold is None:
            return scores
        return {"order": _rate([self._gold.order(*row) for row in rows])} | scores

    def main_topic(self, story: Sequence[str]) -> tuple[str, float]:
        """Returns the topic that has most of the story's events, and their share."""
        counts = Counter(topic for text in story for topic in sorted(self._topics[text]))
        ((topic, count),) = counts.most_common(1)
        return topic, count / len(story)

    def sources(self, story: Sequence[str]) -> list[int]:
        """Attributes each event to the corpus story that has it and most of the other events."""
        counts = self._source_counts(story)
        return [max(sorted(self._sources[text]), key=counts.__getitem__) for text in story]

    def _source_counts(self, story: Sequence[str]) -> Counter[int]:
        return Counter(index for text in story for index in self._sources[text])

    def _largest_source(self, story: Sequence[str]) -> float:
        return max(self._source_counts(story).values()) / len(story)

    def _place_order(self, story: Sequence[str]) -> tuple[int, int]:
        """Counts the pairs whose mean places strictly rise, and all pairs."""
        pairs = list(combinations((self.places[text] for text in story), 2))
        return sum(earlier < later for earlier, later in pairs), len(pairs)

    def _novel(self, story: Sequence[str]) -> tuple[int, int]:
        return sum(pair not in self._adjacent for pair in pairwise(story)), len(story) - 1

    def _repeats(self, story: Sequence[str], topic: str) -> tuple[int, int]:
        clusters = self._gold.clusters[topic] if self._gold else {}
        return len(story) - len({clusters.get(text, text) for text in story}), len(story)


def _rate(counts: Sequence[tuple[int, int]]) -> Estimate:
    """Returns the micro-average of each story's (hits, total)."""
    return Estimate.of_sums(lambda sums: sums[0] / np.maximum(sums[1], 1), counts, UNIT)
