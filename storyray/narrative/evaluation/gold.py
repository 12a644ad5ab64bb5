"""Clusters of sentences that people judged to be one event. Nothing in training may import it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from storyray.data.reading import as_text, read_files
from storyray.data.scheherazade import read_gold_file
from storyray.errors import StoryrayError
from storyray.evaluation.estimates import UNIT, Estimate, Scores
from storyray.narrative.corpus import EventCorpus
from storyray.storage import public_name

_MEETINGS, _AGREEMENT = 3, 0.9


@dataclass(frozen=True)
class Gold:
    clusters: dict[str, dict[str, int]]
    """For each topic, the cluster of each sentence. The files' ids are unreliable; text is not."""
    agreed: set[tuple[int, int]]
    """Clusters that meet in 3 or more stories, in the order that 90% of those have them."""

    @classmethod
    def read(cls, data: str | Path, corpus: EventCorpus) -> "Gold":
        """A file's clusters are for the topic of its name, or for every topic if none has that."""
        topics, events = corpus.topics, set(corpus.events)
        clusters: dict[str, dict[str, int]] = {topic: {} for topic in topics}
        found = [
            (name, [text for text in sentences if text in events])
            for name, sentences in read_files(str(data), (".gold",), _read)
        ]
        named = {name.casefold() for name, _ in found} & set(topics)
        for number, (name, sentences) in enumerate(found):
            for topic in topics:
                if not named or topic == name.casefold():
                    clusters[topic] |= dict.fromkeys(sentences, number)
        met = Counter(
            pair
            for tale in corpus.stories
            for pair in combinations(dict.fromkeys(_of(clusters[tale.topic], tale.sentences)), 2)
        )
        agreed = {
            (a, b)
            for (a, b), count in met.items()
            if (both := count + met[b, a]) >= _MEETINGS and count >= _AGREEMENT * both
        }
        if not agreed:
            raise StoryrayError(
                f"{public_name(data)}: no two of its clusters meet in {_MEETINGS} of the run's "
                "stories. Are these the .gold files of another corpus?"
            )
        return cls(clusters, agreed)

    def order(self, story: Sequence[str], topic: str) -> tuple[int, int]:
        """Pairs in the agreed order, and pairs that have one."""
        pairs = list(combinations(_of(self.clusters[topic], story), 2))
        right = sum(pair in self.agreed for pair in pairs)
        return right, right + sum(pair[::-1] in self.agreed for pair in pairs)

    def score_embedding(self, embed: Callable[[Sequence[str]], Any]) -> Scores:
        """Each sentence ranks the others of its topic by cosine. Its cluster should lead."""
        precisions, firsts = [], []
        for members in filter(None, self.clusters.values()):
            labels, vectors = np.array(list(members.values())), np.asarray(embed(list(members)))
            likeness = vectors @ vectors.T
            np.fill_diagonal(likeness, -np.inf)
            hits = (labels[np.argsort(-likeness, kind="stable")] == labels[:, None])[:, :-1]
            for row in hits[hits.any(1)]:
                precisions.append((row.cumsum() / np.arange(1, len(row) + 1))[row].mean())
                firsts.append(row[0])
        if not firsts:
            return {}
        return {
            "average_precision": Estimate.mean(precisions, UNIT),
            "nearest": Estimate.share(firsts),
        }


def _read(stream: Any, name: str) -> Any:
    return read_gold_file(as_text(stream), name)


def _of(clusters: dict[str, int], story: Iterable[str]) -> list[int]:
    return [clusters[text] for text in story if text in clusters]
