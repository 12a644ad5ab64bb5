"""Gold clusters: sentences that people labelled as one event. Training must not import this."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from storyray.data.files import as_text, read_files
from storyray.data.scheherazade import read_gold_file
from storyray.errors import StoryrayError
from storyray.evaluation.estimates import UNIT, Estimate, Scores
from storyray.narrative.corpus import EventCorpus
from storyray.storage import public_name

_MIN_STORIES, _MIN_AGREEMENT = 3, 0.9


@dataclass(frozen=True)
class Gold:
    clusters: dict[str, dict[str, int]]
    """Each sentence's cluster, by topic. The key is text, as the files' ids are unreliable."""
    agreed: set[tuple[int, int]]
    """Pairs of clusters that share 3 or more stories, in the order that 90% of those have them."""

    @classmethod
    def read(cls, data: str | Path, corpus: EventCorpus) -> "Gold":
        """Reads `.gold` files. Each covers the topic of its name, or all if no name is a topic."""
        topics, events = corpus.topics, set(corpus.events)
        clusters: dict[str, dict[str, int]] = {topic: {} for topic in topics}
        groups = list(read_files(str(data), (".gold",), lambda f, n: read_gold_file(as_text(f), n)))
        named = {name.casefold() for name, _ in groups} & set(topics)
        for index, (name, sentences) in enumerate(groups):
            for topic in topics:
                if not named or topic == name.casefold():
                    clusters[topic] |= {text: index for text in sentences if text in events}
        stories = (_cluster_ids(clusters[story.topic], story.sentences) for story in corpus.stories)
        counts = Counter(pair for ids in stories for pair in combinations(dict.fromkeys(ids), 2))
        agreed = {
            (a, b)
            for (a, b), count in counts.items()
            if (both := count + counts[b, a]) >= _MIN_STORIES and count >= _MIN_AGREEMENT * both
        }
        if not agreed:
            raise StoryrayError(
                f"{public_name(data)}: no two of its clusters meet in {_MIN_STORIES} of the run's "
                "stories. Are these the .gold files of another corpus?"
            )
        return cls(clusters, agreed)

    def order(self, story: Sequence[str], topic: str) -> tuple[int, int]:
        """Counts the story's pairs that are in their agreed order, and all that have one."""
        pairs = list(combinations(_cluster_ids(self.clusters[topic], story), 2))
        correct = sum(pair in self.agreed for pair in pairs)
        return correct, correct + sum(pair[::-1] in self.agreed for pair in pairs)

    def score_embedding(self, embed: Callable[[Sequence[str]], Any]) -> Scores:
        """Scores how well each sentence retrieves its cluster from its topic, by cosine."""
        precisions, top_hits = [], []
        for members in filter(None, self.clusters.values()):
            labels, vectors = np.array(list(members.values())), np.asarray(embed(list(members)))
            cosines = vectors @ vectors.T
            np.fill_diagonal(cosines, -np.inf)
            hits = (labels[np.argsort(-cosines, kind="stable")] == labels[:, None])[:, :-1]
            for row in hits[hits.any(1)]:  # scikit-learn's function is over 20 times slower here
                precisions.append((row.cumsum() / np.arange(1, len(row) + 1))[row].mean())
                top_hits.append(row[0])
        if not top_hits:
            return {}
        return {
            "average_precision": Estimate.mean(precisions, UNIT),
            "nearest": Estimate.share(top_hits),
        }


def _cluster_ids(clusters: dict[str, int], story: Iterable[str]) -> list[int]:
    return [clusters[text] for text in story if text in clusters]
