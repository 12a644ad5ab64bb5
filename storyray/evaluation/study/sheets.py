"""Blinded, shuffled sheets, one of each kind for each rater."""

import csv
import io
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from storyray.evaluation.study.key import Item, Key, save_key
from storyray.models.randomness import derive_seed
from storyray.runs.files import write_atomically
from storyray.runs.networks import STAGES, Stage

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


def shuffler(*contents: int | str) -> tuple[random.Random, str]:
    """With the study's mark, so that another's sheets are refused and not scored by this key."""
    study = derive_seed(*contents)
    return random.Random(study), f"K{study % 16**4:04X}"


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does."""
    return f"'{cell}" if cell.startswith(tuple("=+-@＝＋－＠")) else cell


def write_csv(path: Path, rows: Sequence[Sequence[str]]) -> None:
    text = io.StringIO()
    # Every cell is quoted, or a spreadsheet that splits at semicolons could find a formula in one.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    write_atomically(path, text.getvalue().encode("utf-8-sig"))  # without the mark Excel guesses
