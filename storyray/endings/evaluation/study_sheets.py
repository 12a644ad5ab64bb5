"""Writes the blind study of endings: a scale sheet for each rater, and often a pairs sheet."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, Field

from storyray.endings.model_store import STAGES
from storyray.evaluation.study_key import StudyKey
from storyray.evaluation.study_questions import Question, choice_column, whole_number_column
from storyray.evaluation.study_sheets import escape_formula, save_key, study_rng, write_csv
from storyray.runs.files import write_atomically

LEVELS = ("Bad (0)", "Relevant (1)", "Good (2)", "Perfect (3)")
TIES = ("both good", "both bad")

_CRITERIA = """\
- Language: the ending reads naturally, with no errors of grammar.
- Relevance: its names, pronouns and phrases belong to this story.
- Logic: it could follow from what happened.
"""
_SCORES = """\
0  Bad       It makes no sense, and has nothing to do with the story.
1  Relevant  Part of it has to do with the story.
2  Good      It has much to do with the story.
3  Perfect   It is well written, belongs to the story and follows from it.
"""
_SCALE = Question(
    "You get the start of a story, and an ending that was written as its last sentence. Judge "
    f"three things:\n\n{_CRITERIA}\nGive the ending one score:\n\n{_SCORES}",
    ("story", "ending"),
    {"score": whole_number_column("score", 0, len(LEVELS) - 1)},
)
_PAIR = Question(
    "You get the start of a story, and two endings that were written as its last sentence. Judge "
    f"three things in each:\n\n{_CRITERIA}\nChoose the better ending. If neither is better, say "
    "whether both are good or both are bad.\n",
    ("story", "ending A", "ending B"),
    {"choice": choice_column(("A", "B", *TIES))},
)


@dataclass(frozen=True)
class Item:
    """A row of one rater's sheet."""

    rater: int
    story: int
    sources: Annotated[tuple[str, ...], Field(validation_alias=AliasChoices("sources", "stages"))]
    """On a scale sheet, the source of each sample that gave this ending. In a pair, the sources of
    A and B. A key of format 1 calls them `stages`."""
    ending: int = 0
    """Which of the story's different endings a scale sheet shows."""


@dataclass(frozen=True, kw_only=True)
class Key(StudyKey):
    """The key of a study of endings."""

    raters: int
    sources: tuple[str, ...] = STAGES
    scale: dict[str, Item]
    pairs: dict[str, Item]

    def __post_init__(self) -> None:
        items = (self.scale | self.pairs).values()
        if not {source for item in items for source in item.sources} <= set(self.sources):
            raise ValueError("An item has an unknown source.")

    @property
    def questions(self) -> dict[str, Question]:
        return dict.fromkeys(self.scale, _SCALE) | dict.fromkeys(self.pairs, _PAIR)

    @property
    def subjects(self) -> dict[str, Hashable]:
        singles = {name: (it.story, it.sources, it.ending) for name, it in self.scale.items()}
        return {**singles, **{name: item.story for name, item in self.pairs.items()}}


def write_study(
    folder: Path,
    contexts: Sequence[str],
    endings: Mapping[str, Sequence[Sequence[str]]],
    raters: int,
    seed: int,
) -> None:
    """Writes the sheets and the key. `endings` has each source's samples for each context.

    There are pairs sheets when two sources wrote one ending each.
    """
    texts = [text for stories in endings.values() for samples in stories for text in samples]
    rng, prefix = study_rng(seed, raters, *contexts, *texts)
    key = Key(raters=raters, sources=tuple(endings), scale={}, pairs={})
    has_pairs = len(endings) == 2 and all(len(s) == 1 for each in endings.values() for s in each)
    for rater in range(1, raters + 1):
        singles, pairs = list[tuple[Item, list[str]]](), list[tuple[Item, list[str]]]()
        for story in rng.sample(range(len(contexts)), len(contexts)):
            for number, (ending, sources) in enumerate(_sources_by_ending(endings, story).items()):
                singles.append((Item(rater, story, sources, number), [ending]))
            if has_pairs:  # sides alternate, so that each source is A as often as B
                sides = key.sources[:: 1 if (len(pairs) + rater) % 2 else -1]
                pairs.append((Item(rater, story, sides), [endings[s][story][0] for s in sides]))
        sheets = [("scale", _SCALE, singles, key.scale), ("pairs", _PAIR, pairs, key.pairs)]
        for kind, question, items, by_name in sheets[: 1 + has_pairs]:
            rows = [["item", *question.shown, *question.columns]]
            for number, (item, offered) in enumerate(rng.sample(items, len(items)), start=1):
                by_name[name := f"{prefix}-R{rater}-{kind[0].upper()}{number:03d}"] = item
                shown = [contexts[item.story], *offered]
                rows.append([name, *map(escape_formula, shown), ""])
                if rater == 1:
                    key.texts[name] = dict(zip(question.shown, shown, strict=True))
            write_csv(folder / "sheets" / f"rater-{rater}-{kind}.csv", rows)
    write_atomically(folder / "sheets" / "instructions.txt", _instructions(has_pairs))
    save_key(folder, key)


def _sources_by_ending(
    endings: Mapping[str, Sequence[Sequence[str]]], story: int
) -> dict[str, tuple[str, ...]]:
    """Groups a story's samples by their text, so that an ending is rated once."""
    sources: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for source, stories in endings.items():
        for ending in stories[story]:
            sources[ending] += (source,)
    return sources


def _instructions(has_pairs: bool) -> str:
    order = "do the scale sheet first" if has_pairs else "rate each row on its own"
    pairs = 'In the pairs sheet, put one of these under "choice": A, B, both good, both bad.\n\n'
    return f"""\
Each row has the start of a story and what a program wrote as its last sentence. Work alone, and
{order}. Judge three things:

{_CRITERIA}
In the scale sheet, put one number under "score":

{_SCORES}
{pairs if has_pairs else ""}\
Leave the "item" column as it is. Save each sheet as CSV or as an Excel workbook (.xlsx).
"""
