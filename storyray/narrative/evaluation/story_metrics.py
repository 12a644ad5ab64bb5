"""Measures of a set of stories that are made of a corpus's events."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import fmean

import numpy as np

from storyray.evaluation.estimates import NON_NEGATIVE, UNIT, Estimate, Scores
from storyray.narrative.corpus import EventCorpus
from storyray.narrative.evaluation.gold import Gold
from storyray.narrative.resemblance import Resemblance, Stories, is_first_occurrence


class StoryMetrics:
    def __init__(self, corpus: EventCorpus, gold: Gold | None) -> None:
        self._corpus_stories, self._gold = corpus.stories, gold
        self._resemblance, self._test = Resemblance(corpus), corpus.part("test")
        self._tested = [sorted(story) for story in self._test]
        self._adjacent = {
            pair for tale in self._corpus_stories for pair in pairwise(tale.sentences)
        }
        self._sources: dict[str, set[int]] = defaultdict(set)
        places = defaultdict(list)
        for number, tale in enumerate(self._corpus_stories):
            for position, text in enumerate(tale.sentences):
                self._sources[text].add(number)
                places[text].append(position / (len(tale.sentences) - 1))
        self.places = {text: fmean(each) for text, each in places.items()}
        self._topics = {
            text: {self._corpus_stories[number].topic for number in sources}
            for text, sources in self._sources.items()
        }

    def measure(self, stories: Stories, own: bool = False) -> Scores:
        """With `own` they are the corpus's, and its test stories must not resemble themselves."""
        topics = [self.main_topic(story) for story in stories]
        rows = list(zip(stories, (topic for topic, _ in topics), strict=True))
        unseen = [story for story in stories if not own or sorted(story) not in self._tested]
        scores = {
            "place_order": _rate([self._in_place(story) for story in stories]),
            "topic": Estimate.mean([share for _, share in topics], UNIT),
            "novel": _rate([self._novel(story) for story in stories]),
            "repeats": _rate([self._repeats(*row) for row in rows]),
            "source": Estimate.mean([self._largest_source(story) for story in stories], UNIT),
            "length": Estimate.mean([len(story) for story in stories], NON_NEGATIVE),
            "distinct": Estimate.share(is_first_occurrence(stories)),
            "resemblance": self._resemblance(unseen, self._test, penalize_copies=not own),
        }
        if self._gold is None:
            return scores
        return {"order": _rate([self._gold.order(*row) for row in rows])} | scores

    def main_topic(self, story: Sequence[str]) -> tuple[str, float]:
        """The topic that has most of the story's events, and their share."""
        held = Counter(topic for text in story for topic in sorted(self._topics[text]))
        ((topic, count),) = held.most_common(1)
        return topic, count / len(story)

    def sources(self, story: Sequence[str]) -> list[int]:
        """A corpus story for each event: of those that have it, the one with most of the rest."""
        held = self._held(story)
        return [max(sorted(self._sources[text]), key=held.__getitem__) for text in story]

    def _held(self, story: Sequence[str]) -> Counter[int]:
        return Counter(number for text in story for number in self._sources[text])

    def _largest_source(self, story: Sequence[str]) -> float:
        return max(self._held(story).values()) / len(story)

    def _in_place(self, story: Sequence[str]) -> tuple[int, int]:
        """Events that have the same mean place are not in order."""
        pairs = list(combinations((self.places[text] for text in story), 2))
        return sum(earlier < later for earlier, later in pairs), len(pairs)

    def _novel(self, story: Sequence[str]) -> tuple[int, int]:
        return sum(pair not in self._adjacent for pair in pairwise(story)), len(story) - 1

    def _repeats(self, story: Sequence[str], topic: str) -> tuple[int, int]:
        clusters = self._gold.clusters[topic] if self._gold else {}
        return len(story) - len({clusters.get(text, text) for text in story}), len(story)


def _rate(counts: Sequence[tuple[int, int]]) -> Estimate:
    """Hits over chances, pooled over the stories."""
    return Estimate.of_sums(lambda sums: sums[0] / np.maximum(sums[1], 1), counts, UNIT)
