"""Writes and scores the human study that Chourdakis and Reiss (2017, section 4) designed."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from storyray.evaluation.estimates import NON_NEGATIVE, Estimate, Limits
from storyray.evaluation.study_key import StudyKey
from storyray.evaluation.study_questions import Answer, Question, whole_number_column, word_column
from storyray.evaluation.study_sheets import save_key, study_rng, write_csv
from storyray.evaluation.tables import Measure, Rows, format_p_value
from storyray.narrative.corpus import Stories
from storyray.narrative.narrator import Narrator
from storyray.narrative.run import NarrativeRun
from storyray.runs.files import write_atomically

log = logging.getLogger(__name__)

SOURCES = ("people", "random", "skipgram", "agent")
PER_RATER = 2
"""The number of stories that each rater gets from each source."""

_SCALES: dict[str, Limits] = {"edits": NON_NEGATIVE, "interest": (1, 5)}
_COLUMNS = """\
edits     How many changes would make the story coherent? Moving, deleting or adding one event is
          one change. Put 0 if it needs none.
interest  From 1 (not at all interesting) to 5 (very interesting).
topic     The one word that best says what the story is about.
"""
_INSTRUCTIONS = f"""\
Each row is a story, with one event to a line. Work alone, and fill three cells for each:

{_COLUMNS}
Leave the "item" column as it is. Save the sheet as CSV UTF-8 or as an Excel workbook (.xlsx).
"""
_QUESTION = Question(
    f"You get a story, with one event to a line. Answer three things about it:\n\n{_COLUMNS}",
    ("story",),
    {
        "edits": whole_number_column("number of edits", 0, 999),
        "interest": whole_number_column("interest", 1, 5),
        "topic": word_column(),
    },
)


@dataclass(frozen=True)
class Narration:
    """A row of one rater's sheet, in a study of narratives."""

    rater: int
    source: str
    story: int


@dataclass(frozen=True, kw_only=True)
class NarrativeKey(StudyKey):
    """The key of a study of narratives."""

    narrations: dict[str, Narration]

    @property
    def questions(self) -> dict[str, Question]:
        return dict.fromkeys(self.narrations, _QUESTION)

    @property
    def subjects(self) -> dict[str, Hashable]:
        return {name: (item.source, item.story) for name, item in self.narrations.items()}


def create_narrative_study(
    run: NarrativeRun, folder: Path, stories: int, raters: int, seed: int
) -> None:
    """Takes up to `stories` stories from each source, and writes the sheets."""
    human, narrator = [story.sentences for story in run.corpus.stories], Narrator(run)
    count = min(stories, len(human), PER_RATER * raters)
    if count < stories:
        log.warning(f"The corpus and the raters allow {count} stories from each source.")
    # Each source has its own seed, or a rater would see the same opening twice.
    generated = {
        source: narrator.generate(source, count, seed * len(SOURCES) + number)
        for number, source in enumerate(SOURCES[1:])
    }
    people = random.Random(seed).sample(human, count)
    write_narrative_study(folder, {"people": people, **generated}, raters, seed)


def write_narrative_study(
    folder: Path, stories: Mapping[str, Stories], raters: int, seed: int
) -> None:
    """Writes the sheets. Each rater gets two stories from each source, in rotation."""
    texts = (text for pool in stories.values() for story in pool for text in story)
    (rng, mark), key = study_rng(seed, raters, *texts), NarrativeKey(narrations={})
    for rater in range(1, raters + 1):
        items = [
            Narration(rater, source, (PER_RATER * (rater - 1) + turn) % len(pool))
            for source, pool in stories.items()
            for turn in range(min(PER_RATER, len(pool)))
        ]
        rows = [["item", *_QUESTION.shown, *_QUESTION.columns]]
        for number, item in enumerate(rng.sample(items, len(items)), start=1):
            key.narrations[name := f"{mark}-R{rater}-N{number:03d}"] = item
            # The numbers help in counting edits, and no cell then starts as a formula does.
            events = enumerate(stories[item.source][item.story], start=1)
            key.texts[name] = {"story": "\n".join(f"{n}. {text}" for n, text in events)}
            rows.append([name, key.texts[name]["story"], "", "", ""])
        write_csv(folder / "sheets" / f"rater-{rater}.csv", rows)
    write_atomically(folder / "sheets" / "instructions.txt", _INSTRUCTIONS)
    save_key(folder, key)


def score_narratives(key: NarrativeKey, answers: Sequence[Answer]) -> dict[str, Any]:
    """Scores the answers. Ratings are averaged within a story first, as several raters saw each."""
    ratings: dict[tuple[str, str], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        item = key.narrations[answer.item]
        ratings[item.source, answer.column][item.story].append(answer.value)
    means = {
        (source, scale): [fmean(map(int, story)) for story in ratings[source, scale].values()]
        for source in SOURCES
        for scale in _SCALES
    }
    sources = {
        source: {scale: _summary(means[source, scale], _SCALES[scale]) for scale in _SCALES}
        | {"topic": _words(list(ratings[source, "topic"].values()))}
        for source in SOURCES
    }
    differences = {
        source: {
            scale: Estimate.unpaired(agent, other, _SCALES[scale]).as_difference()
            for scale in _SCALES
            if min(len(agent := means["agent", scale]), len(other := means[source, scale])) > 1
        }
        for source in SOURCES[:-1]
    }
    return {"sources": sources, "agent_less": differences}


def _summary(means: Sequence[float], limits: Limits) -> dict[str, Any] | None:
    if not means:
        return None
    estimate = Estimate.mean(means, limits)
    return {"mean": estimate.value, **estimate.bounds(), "stories": len(means)}


def _words(stories: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Counts the topic words, and how often two raters of one story chose the same one."""
    same = [one == other for words in stories for one, other in combinations(words, 2)]
    counts = Counter(word for words in stories for word in words)
    return {"agreement": fmean(same) if same else None, "words": dict(counts.most_common())}


def narrative_tables(metrics: Mapping[str, Any]) -> list[Rows]:
    sources = [["source", "edits needed", "interest, 1 to 5", "same topic word", "commonest words"]]
    for source, scores in metrics["sources"].items():
        agreement, words = scores["topic"]["agreement"], list(scores["topic"]["words"].items())
        means = [_cell(scores[scale], "mean") for scale in _SCALES]
        commonest = ", ".join(f"{word} ({count})" for word, count in words[:5])
        sources.append([source, *means, "" if agreement is None else f"{agreement:.0%}", commonest])
    differences = [["agent less", "edits needed", "p", "interest", "p"]]
    for source, scores in metrics["agent_less"].items():
        differences.append([source])
        for difference in map(scores.get, _SCALES):
            differences[-1] += [
                _cell(difference, "difference"),
                format_p_value(difference["p"]) if difference else "",
            ]
    return [sources, differences]


def _cell(estimate: Mapping[str, Any] | None, name: str) -> str:
    if estimate is None:
        return ""
    numbers = [
        Measure("", 2).number(estimate[part], signed=name == "difference")
        for part in (name, "low", "high")
        if estimate[part] is not None
    ]
    return numbers[0] + (f" [{', '.join(numbers[1:])}]" if numbers[1:] else "")
