"""`storyray score`. It starts no Ray and unpickles nothing."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from storyray.config.loading import parse_override
from storyray.data.sentences import Context, sentences_of
from storyray.endings.inference import Sentences
from storyray.endings.run import EndingRun
from storyray.endings.scoring import EndingScorer, Score
from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.rewards.judge import LanguageJudge
from storyray.storage import StoragePath

_JUDGED_AT_ONCE = 64


def score(
    run: str | StoragePath,
    data: str | StoragePath | Iterable[Context],
    overrides: Iterable[str] = (),
    *,
    stage: str | None = None,
    judge: str | None = None,
    trust_functions: bool = False,
) -> Iterator[Score]:
    """Yields what the rewards of a run or an export give the ending of each story.

    `data` names stories as for `train`, or holds them, each as a text or a list of sentences.
    `overrides` are `rewards.NAME.KEY=value` strings that add, change or remove rewards, and
    `data.*` settings for a file, whose endings are otherwise of the size that the run writes.
    `judge` names a causal language model, whose coherence for each ending is added.
    `trust_functions` runs the run's reward functions even if you have not trained with them.
    """
    opened, changes = EndingRun.open(run), dict(map(parse_override, overrides))
    reading = {key: changes.pop(key) for key in list(changes) if key.startswith("data.")}
    if others := [key for key in changes if key.partition(".")[0] != "rewards"]:
        raise StoryrayError(f"`score` can change only the rewards, and not {others[0]}.")
    scorer = EndingScorer(opened, stage, trust_functions, changes)
    scores = scorer.score(_read(opened, data, reading))
    return scores if judge is None else _judged(scores, LanguageJudge(judge, Hardware.detect()))


def _judged(scores: Iterable[Score], judge: LanguageJudge) -> Iterator[Score]:
    """Adds the judge's score. Neighbours that share a context are read together."""
    for context, neighbours in groupby(scores, key=lambda each: each.context):
        while batch := list(islice(neighbours, _JUDGED_AT_ONCE)):
            ratings = judge.rate(context, (each.ending for each in batch))
            yield from (replace(each, judge=ratings[each.ending].coherence) for each in batch)


def _read(
    run: EndingRun, data: str | StoragePath | Iterable[Context], settings: Mapping[str, Any]
) -> Iterator[Sentences]:
    if isinstance(data, str | StoragePath):
        return (story.sentences for story in run.read_to_score(data, settings))
    return _checked(data)


def _checked(stories: Iterable[Context]) -> Iterator[Sentences]:
    for number, story in enumerate(stories, start=1):
        if len(sentences := sentences_of(story, f"Story {number}")) < 2:
            raise StoryrayError(f"Story {number} has one sentence, and needs a context as well.")
        yield sentences
