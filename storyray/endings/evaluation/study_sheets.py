"""Creates the blind study of endings: a scale sheet and a pairs sheet for each rater."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from storyray.data.reading import read_stories
from storyray.endings.inference import EndingModel
from storyray.endings.model_store import STAGES, Stage
from storyray.endings.run import EndingRun
from storyray.evaluation.study_answers import Columns, parse_choice, parse_whole_number
from storyray.evaluation.study_sheets import save_key, study_rng, write_csv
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

log = logging.getLogger(__name__)

LEVELS = ("Bad (0)", "Relevant (1)", "Good (2)", "Perfect (3)")
TIES = ("both good", "both bad")


@dataclass(frozen=True)
class Item:
    """A row of one rater's sheet."""

    rater: int
    story: int
    stages: tuple[Stage, ...]
    """On a scale sheet, the stages that wrote this ending. In a pair, those that wrote A and B."""


@dataclass(frozen=True)
class Key:
    """The study's `key.json`, which says which model wrote each item.

    Item names are unique across the sheets, so that files can be renamed or merged.
    """

    raters: int
    scale: dict[str, Item]
    pairs: dict[str, Item]
    format: int = 1

    @property
    def questions(self) -> dict[str, Columns]:
        scale: Columns = {"score": partial(parse_whole_number, "score", 0, len(LEVELS) - 1)}
        pairs: Columns = {"choice": partial(parse_choice, ("A", "B", *TIES))}
        return dict.fromkeys(self.scale, scale) | dict.fromkeys(self.pairs, pairs)


def create_ending_study(
    run: EndingRun, folder: Path, data: str | Path | None, stories: int, raters: int, seed: int
) -> None:
    """Has both stages end random test stories, or contexts from `data`, and writes the sheets."""
    models = {stage: EndingModel(run, stage) for stage in STAGES}
    if data is None:
        pool = list(dict.fromkeys(tuple(story[:-1]) for story in run.held_out("test")))
    else:
        pool = list(dict.fromkeys(story.sentences for story in read_stories(data)))
    if len(pool) < stories:
        log.warning(f"There are only {len(pool)} different stories, so the study has that many.")
    contexts = random.Random(seed).sample(pool, min(stories, len(pool)))
    endings = {stage: model.write(contexts) for stage, model in models.items()}
    write_study(folder, [" ".join(context) for context in contexts], endings, raters, seed)


def write_study(
    folder: Path,
    contexts: Sequence[str],
    endings: Mapping[Stage, Sequence[str]],
    raters: int,
    seed: int,
) -> None:
    texts = (text for stage in STAGES for text in endings[stage])
    (rng, prefix), key = study_rng(seed, raters, *contexts, *texts), Key(raters, {}, {})
    for rater in range(1, raters + 1):
        singles, pairs = list[Item](), list[Item]()
        for story in rng.sample(range(len(contexts)), len(contexts)):
            # An ending that both wrote is rated once. Sides alternate, so each model is A as often.
            same = len({endings[stage][story] for stage in STAGES}) == 1
            authors = [STAGES] if same else [(stage,) for stage in STAGES]
            singles += [Item(rater, story, stages) for stages in authors]
            pairs.append(Item(rater, story, STAGES[:: 1 if (len(pairs) + rater) % 2 else -1]))
        for kind, items, by_name, header in (
            ("scale", singles, key.scale, ["ending", "score"]),
            ("pairs", pairs, key.pairs, ["ending A", "ending B", "choice"]),
        ):
            rows = [["item", "story", *header]]
            for number, item in enumerate(rng.sample(items, len(items)), start=1):
                by_name[name := f"{prefix}-R{rater}-{kind[0].upper()}{number:03d}"] = item
                shown = [endings[stage][item.story] for stage in item.stages[: len(header) - 1]]
                rows.append([name, *map(_escape_formula, [contexts[item.story], *shown]), ""])
            write_csv(folder / "sheets" / f"rater-{rater}-{kind}.csv", rows)
    write_atomically(folder / "sheets" / "instructions.txt", _INSTRUCTIONS)
    save_key(folder, key)


def _escape_formula(cell: str) -> str:
    """Prefixes a quote to a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if cell.startswith(tuple("=+-@＝＋－＠")) else cell
