"""The study that Chourdakis and Reiss (2017, section 4) designed: its sheets and its scores."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from storyray.evaluation.estimates import NON_NEGATIVE, Estimate, Limits
from storyray.evaluation.study_answers import Columns, whole_number, word
from storyray.evaluation.study_sheets import save_key, shuffler, write_csv
from storyray.evaluation.tables import Measure, Rows, p_value
from storyray.runs.files import write_atomically

SOURCES = ("people", "random", "skipgram", "agent")
PER_RATER = 2
"""Stories from each source."""

_SCALES: dict[str, Limits] = {"edits": NON_NEGATIVE, "interest": (1, 5)}
_INSTRUCTIONS = """\
Each row is a story, with one event to a line. Work alone, and fill three cells for each:

edits     How many changes would make the story coherent? Moving, deleting or adding one event is
          one change. Put 0 if it needs none.
interest  From 1 (not at all interesting) to 5 (very interesting).
topic     The one word that best says what the story is about.

Leave the "item" column as it is. Save the sheet as CSV UTF-8 or as an Excel workbook (.xlsx).
"""


@dataclass(frozen=True)
class Narration:
    """A row of one rater's sheet, in a study of narratives."""

    rater: int
    source: str
    story: int


@dataclass(frozen=True)
class NarrativeKey:
    narrations: dict[str, Narration]
    format: int = 1

    @property
    def questions(self) -> dict[str, Columns]:
        columns: Columns = {
            "edits": partial(whole_number, "number of edits", 0, 999),
            "interest": partial(whole_number, "interest", 1, 5),
            "topic": word,
        }
        return dict.fromkeys(self.narrations, columns)


def write_narrative_study(
    folder: Path, stories: Mapping[str, Sequence[Sequence[str]]], raters: int, seed: int
) -> None:
    """Each rater gets two stories from each source, and stories are rated equally often."""
    texts = (text for told in stories.values() for story in told for text in story)
    (rng, mark), key = shuffler(seed, raters, *texts), NarrativeKey({})
    for rater in range(1, raters + 1):
        items = [
            Narration(rater, source, (PER_RATER * (rater - 1) + turn) % len(told))
            for source, told in stories.items()
            for turn in range(min(PER_RATER, len(told)))
        ]
        rows = [["item", "story", *_SCALES, "topic"]]
        for number, item in enumerate(rng.sample(items, len(items)), start=1):
            key.narrations[name := f"{mark}-R{rater}-N{number:03d}"] = item
            # The numbers help in counting edits, and no cell then starts as a formula does.
            events = enumerate(stories[item.source][item.story], start=1)
            rows.append([name, "\n".join(f"{n}. {text}" for n, text in events), "", "", ""])
        write_csv(folder / "sheets" / f"rater-{rater}.csv", rows)
    write_atomically(folder / "sheets" / "instructions.txt", _INSTRUCTIONS)
    save_key(folder, key)


def score_narratives(key: NarrativeKey, answers: Mapping[tuple[str, str], str]) -> dict[str, Any]:
    """The story is the unit, since several raters saw each."""
    given: dict[tuple[str, str], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (name, column), answer in answers.items():
        item = key.narrations[name]
        given[item.source, column][item.story].append(answer)
    means = {
        (source, scale): [fmean(map(int, each)) for each in given[source, scale].values()]
        for source in SOURCES
        for scale in _SCALES
    }
    sources = {
        source: {scale: _summary(means[source, scale], _SCALES[scale]) for scale in _SCALES}
        | {"topic": _words(list(given[source, "topic"].values()))}
        for source in SOURCES
    }
    leads = {
        source: {
            scale: Estimate.unpaired(ours, theirs, _SCALES[scale]).as_difference()
            for scale in _SCALES
            if min(len(ours := means["agent", scale]), len(theirs := means[source, scale])) > 1
        }
        for source in SOURCES[:-1]
    }
    answered = len({name for name, _ in answers})
    blank = len(key.narrations) - answered
    return {"answered": answered, "blank": blank, "sources": sources, "agent_less": leads}


def _summary(means: Sequence[float], limits: Limits) -> dict[str, Any] | None:
    if not means:
        return None
    estimate = Estimate.mean(means, limits)
    return {"mean": estimate.value, **estimate.bounds(), "stories": len(means)}


def _words(stories: Sequence[Sequence[str]]) -> dict[str, Any]:
    """`agreement` is how often two raters of one story chose the same word."""
    same = [one == other for words in stories for one, other in combinations(words, 2)]
    counts = Counter(word for words in stories for word in words)
    return {"agreement": fmean(same) if same else None, "words": dict(counts.most_common())}


def narrative_tables(figures: Mapping[str, Any]) -> list[Rows]:
    sources = [["source", "edits needed", "interest, 1 to 5", "same topic word", "commonest words"]]
    for source, found in figures["sources"].items():
        agreement, words = found["topic"]["agreement"], list(found["topic"]["words"].items())
        sources.append(
            [
                source,
                *(_cell(found[scale], "mean") for scale in _SCALES),
                "" if agreement is None else f"{agreement:.0%}",
                ", ".join(f"{word} ({count})" for word, count in words[:5]),
            ]
        )
    leads = [["agent less", "edits needed", "p", "interest", "p"]]
    for source, found in figures["agent_less"].items():
        leads.append([source])
        for lead in map(found.get, _SCALES):
            leads[-1] += [_cell(lead, "difference"), p_value(lead["p"]) if lead else ""]
    return [sources, leads]


def _cell(figure: Mapping[str, Any] | None, name: str) -> str:
    if figure is None:
        return ""
    shown = [
        Measure("", 2).number(figure[part], signed=name == "difference")
        for part in (name, "low", "high")
        if figure[part] is not None
    ]
    return shown[0] + (f" [{', '.join(shown[1:])}]" if shown[1:] else "")
