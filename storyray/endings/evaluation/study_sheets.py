"""Blinded, shuffled sheets, one of each kind for each rater."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from storyray.endings.model_store import STAGES, Stage
from storyray.evaluation.study_answers import Columns, one_of, whole_number
from storyray.evaluation.study_sheets import save_key, shuffler, write_csv
from storyray.runs.files import write_atomically

_INSTRUCTIONS = """\
Each row has the start of a story and what a program wrote as its last sentence. Work alone, and
do the scale sheet first. Judge three things:

- Language: the ending reads naturally, with no errors of grammar.
- Relevance: its names, pronouns and phrases belong to this story.
- Logic: it could follow from what happened.

In the scale sheet, put one number under "score":

0  Bad       It makes no sense, and has nothing to do with the story.
1  Relevant  Part of it has to do with the story.
2  Good      It has much to do with the story.
3  Perfect   It is well written, belongs to the story and follows from it.

In the pairs sheet, put one of these under "choice": A, B, both good, both bad.

Leave the "item" column as it is. Save each sheet as CSV or as an Excel workbook (.xlsx).
"""


LEVELS = ("Bad (0)", "Relevant (1)", "Good (2)", "Perfect (3)")
TIES = ("both good", "both bad")


@dataclass(frozen=True)
class Item:
    """A row of one rater's sheet."""

    rater: int
    story: int
    stages: tuple[Stage, ...]
    """On a scale: who wrote the ending, which may be both. In a pair: who wrote A, and who B."""


@dataclass(frozen=True)
class Key:
    """Items by their names, which no two sheets share, so that files can be renamed or merged."""

    raters: int
    scale: dict[str, Item]
    pairs: dict[str, Item]
    format: int = 1

    @property
    def questions(self) -> dict[str, Columns]:
        scale: Columns = {"score": partial(whole_number, "score", 0, len(LEVELS) - 1)}
        pairs: Columns = {"choice": partial(one_of, ("A", "B", *TIES))}
        return dict.fromkeys(self.scale, scale) | dict.fromkeys(self.pairs, pairs)


def write_study(
    folder: Path,
    contexts: Sequence[str],
    endings: Mapping[Stage, Sequence[str]],
    raters: int,
    seed: int,
) -> None:
    texts = (text for stage in STAGES for text in endings[stage])
    (rng, mark), key = shuffler(seed, raters, *contexts, *texts), Key(raters, {}, {})
    for rater in range(1, raters + 1):
        singles, pairs = list[Item](), list[Item]()
        for story in rng.sample(range(len(contexts)), len(contexts)):
            # An ending that both wrote is rated once. Sides alternate, so that A is each as often.
            same = len({endings[stage][story] for stage in STAGES}) == 1
            authors = [STAGES] if same else [(stage,) for stage in STAGES]
            singles += [Item(rater, story, stages) for stages in authors]
            pairs.append(Item(rater, story, STAGES[:: 1 if (len(pairs) + rater) % 2 else -1]))
        for kind, items, named, header in (
            ("scale", singles, key.scale, ["ending", "score"]),
            ("pairs", pairs, key.pairs, ["ending A", "ending B", "choice"]),
        ):
            rows = [["item", "story", *header]]
            for number, item in enumerate(rng.sample(items, len(items)), start=1):
                named[name := f"{mark}-R{rater}-{kind[0].upper()}{number:03d}"] = item
                shown = [endings[stage][item.story] for stage in item.stages[: len(header) - 1]]
                rows.append([name, *map(_as_text, [contexts[item.story], *shown]), ""])
            write_csv(folder / "sheets" / f"rater-{rater}-{kind}.csv", rows)
    write_atomically(folder / "sheets" / "instructions.txt", _INSTRUCTIONS)
    save_key(folder, key)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does."""
    return f"'{cell}" if cell.startswith(tuple("=+-@＝＋－＠")) else cell
