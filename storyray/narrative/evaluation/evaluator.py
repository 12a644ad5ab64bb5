"""Measuring a narrative run: its agent beside people and every simpler way of telling."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from storyray.errors import StoryrayError
from storyray.evaluation.estimates import Scores
from storyray.evaluation.saved import load, save
from storyray.narrative.evaluation.gold import Gold
from storyray.narrative.evaluation.story_metrics import StoryMetrics
from storyray.narrative.narrator import Narrator
from storyray.narrative.resemblance import Stories, fit_tfidf
from storyray.narrative.run import NarrativeRun
from storyray.storage import public_name

STORY_SOURCES = ("people", "shuffled", "random", "skipgram", "untrained", "agent")

_SHOWN = 4


@dataclass(frozen=True)
class NarrativeOptions:
    gold: str | Path | None = None
    """A `.gold` file of event clusters, or a folder of them."""
    stories: int = 500
    """Told by each method."""

    def __post_init__(self) -> None:
        if not 2 <= self.stories <= 100_000:
            raise StoryrayError("Each method must tell from 2 to 100000 stories.")


@dataclass(frozen=True)
class Conditions:
    """Figures compare only when these are equal."""

    stories: int
    corpus_stories: int
    topics: int
    gold: str | None
    agreed_pairs: int


@dataclass(frozen=True)
class MethodResult:
    scores: Scores
    topics: int
    """That are the main topic of a story."""
    first: list[list[str]]


@dataclass(frozen=True)
class NarrativeEvaluation:
    conditions: Conditions
    tellers: dict[str, MethodResult]
    embeddings: dict[str, Scores]
    """`skipgram` and `tfidf`, against the gold clusters."""
    models: str
    """The run's fingerprint when it was measured."""

    @staticmethod
    def saved(run: NarrativeRun) -> "NarrativeEvaluation | None":
        found = load(NarrativeEvaluation, run)
        return found if found and found.models == _fingerprint(run) else None


def evaluate_runs(
    runs: Sequence[NarrativeRun], options: NarrativeOptions
) -> list[NarrativeEvaluation]:
    return [_evaluate(run, options) for run in runs]


def _evaluate(run: NarrativeRun, options: NarrativeOptions) -> NarrativeEvaluation:
    corpus, narrator = run.corpus, Narrator(run)
    gold = None if options.gold is None else Gold.read(options.gold, corpus)
    story_metrics, rng = StoryMetrics(corpus, gold), random.Random(0)
    people = [tale.sentences for tale in corpus.stories]

    def measure(stories: Stories, own: bool = False) -> MethodResult:
        topics = {story_metrics.main_topic(story)[0] for story in stories}
        return MethodResult(
            story_metrics.measure(stories, own), len(topics), list(map(list, stories[:_SHOWN]))
        )

    shuffled = [rng.sample(story, len(story)) for story in people]
    tellers = {"people": measure(people, own=True), "shuffled": measure(shuffled, own=True)}
    for method in (
        STORY_SOURCES[2:] if "ddpg" in run.results else ("random", "skipgram", "untrained")
    ):
        tellers[method] = measure(narrator.generate(method, options.stories, seed=0))

    embeddings = {}
    if gold is not None:
        tfidf = fit_tfidf(corpus.training_events)
        embeddings = {
            "skipgram": gold.score_embedding(lambda texts: narrator.space.embed(texts).meaning),
            "tfidf": gold.score_embedding(lambda texts: tfidf.transform(texts).toarray()),
        }
    conditions = Conditions(
        options.stories,
        len(people),
        len(corpus.topics),
        None if options.gold is None else Path(public_name(options.gold)).resolve().name or "/",
        len(gold.agreed) if gold else 0,
    )
    evaluation = NarrativeEvaluation(conditions, tellers, embeddings, _fingerprint(run))
    save(evaluation, run)
    return evaluation


def _fingerprint(run: NarrativeRun) -> str:
    settings = run.settings
    digest = hashlib.sha256(json.dumps([settings.story.model_dump(), settings.seed]).encode())
    for phase in run.results:
        digest.update(run.model_file(phase).read_bytes())
    return digest.hexdigest()
