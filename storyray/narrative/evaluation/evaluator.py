"""Scores a narrative run's stories, beside those of people and of each baseline."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from storyray.errors import StoryrayError
from storyray.evaluation.estimates import Scores
from storyray.evaluation.saved import load, save
from storyray.narrative.corpus import Stories
from storyray.narrative.evaluation.gold import Gold
from storyray.narrative.evaluation.story_metrics import StoryMetrics
from storyray.narrative.narrator import Narrator
from storyray.narrative.resemblance import fit_tfidf
from storyray.narrative.run import NarrativeRun
from storyray.storage import public_name

_SHOWN = 4


@dataclass(frozen=True)
class NarrativeOptions:
    gold: str | Path | None = None
    """A `.gold` file of event clusters, or a folder of them."""
    stories: int = 500
    """The number of stories that each method generates."""

    def __post_init__(self) -> None:
        if not 2 <= self.stories <= 100_000:
            raise StoryrayError("Each method must tell from 2 to 100000 stories.")


@dataclass(frozen=True)
class Conditions:
    """What two evaluations must share to be comparable."""

    stories: int
    corpus_stories: int
    topics: int
    gold: str | None
    agreed_pairs: int


@dataclass(frozen=True)
class MethodResult:
    scores: Scores
    topics: int  # how many are the main topic of some story
    first: list[list[str]]  # the first few stories, for the report


@dataclass(frozen=True)
class NarrativeEvaluation:
    conditions: Conditions
    tellers: dict[str, MethodResult]
    embeddings: dict[str, Scores]
    """The scores of `skipgram` and `tfidf` against the gold clusters."""
    models: str
    """A hash of the run's models and story settings, by which a stale evaluation is detected."""
    version: int = 1
    """Of its resemblance. An evaluation with the first, which a copier wins, is made again."""

    @staticmethod
    def saved(run: NarrativeRun) -> "NarrativeEvaluation | None":
        evaluation = load(NarrativeEvaluation, run)
        current = evaluation and (evaluation.models, evaluation.version) == (_fingerprint(run), 2)
        return evaluation if current else None


def evaluate_runs(
    runs: Sequence[NarrativeRun], options: NarrativeOptions
) -> list[NarrativeEvaluation]:
    return [_evaluate(run, options) for run in runs]


def _evaluate(run: NarrativeRun, options: NarrativeOptions) -> NarrativeEvaluation:
    corpus, narrator = run.corpus, Narrator(run)
    gold = None if options.gold is None else Gold.read(options.gold, corpus)
    metrics, rng = StoryMetrics(corpus, gold), random.Random(0)
    people = [story.sentences for story in corpus.stories]

    def measure(stories: Stories, from_corpus: bool = False) -> MethodResult:
        topics = {metrics.main_topic(story)[0] for story in stories}
        first = list(map(list, stories[:_SHOWN]))
        return MethodResult(metrics.measure(stories, from_corpus), len(topics), first)

    shuffled = [rng.sample(story, len(story)) for story in people]
    results = {"people": measure(people, True), "shuffled": measure(shuffled, True)}
    for method in ("random", "skipgram", "untrained", "agent"):
        if method != "agent" or "ddpg" in run.results:
            results[method] = measure(narrator.generate(method, options.stories, seed=0))

    embeddings = {}
    if gold is not None:
        tfidf = fit_tfidf(corpus.training_events)
        embeddings = {
            "skipgram": gold.score_embedding(lambda texts: narrator.space.embed(texts).meaning),
            "tfidf": gold.score_embedding(lambda texts: tfidf.transform(texts).toarray()),
        }
    name = None if options.gold is None else Path(public_name(options.gold)).resolve().name or "/"
    pairs = len(gold.agreed) if gold else 0
    conditions = Conditions(options.stories, len(people), len(corpus.topics), name, pairs)
    evaluation = NarrativeEvaluation(conditions, results, embeddings, _fingerprint(run), version=2)
    save(evaluation, run)
    return evaluation


def _fingerprint(run: NarrativeRun) -> str:
    settings = run.settings
    digest = hashlib.sha256(json.dumps([settings.story.model_dump(), settings.seed]).encode())
    for phase in run.results:
        digest.update(run.model_file(phase).read_bytes())
    return digest.hexdigest()
