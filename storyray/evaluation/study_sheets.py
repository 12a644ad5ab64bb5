"""Writes the sheets and the key of a blind study."""

import csv
import io
import random
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from storyray.models.randomness import derive_seed
from storyray.runs.files import write_atomically

_FORMULA = "(?=[-=+@＝＋－＠])"


def study_rng(*contents: int | str) -> tuple[random.Random, str]:
    """Returns a generator seeded by the study's contents, and a prefix for its item names.

    The prefix lets scoring refuse the sheets of another study.
    """
    study = derive_seed(*contents)
    return random.Random(study), f"K{study % 16**4:04X}"


def escape_formula(cell: str) -> str:
    """Prefixes a quote to a cell that a spreadsheet would otherwise run as a formula."""
    return re.sub(f"^{_FORMULA}", "'", cell)


def unescape_formula(cell: str) -> str:
    return re.sub(f"^'{_FORMULA}", "", cell)


def write_csv(path: Path, rows: Sequence[Sequence[str]]) -> None:
    text = io.StringIO()
    # Every cell is quoted, or a spreadsheet that splits at semicolons could find a formula in one.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    write_atomically(path, text.getvalue().encode("utf-8-sig"))  # Excel needs the BOM


def save_key(folder: Path, key: object) -> None:
    write_atomically(folder / "key.json", TypeAdapter(type(key)).dump_json(key, indent=1))
