"""Leaves out the few rows of a file that lack a part of their story."""

import logging
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from storyray.errors import StoryrayError

log = logging.getLogger(__name__)

Row = TypeVar("Row")

_MIN_ROWS_CHECKED = 10_000


@dataclass(frozen=True)
class Incomplete:
    """What a reader yields in place of a story that has a part missing."""

    problem: str
    """The file, the row and what is missing."""


def leave_out(
    rows: Iterable[Row | Incomplete],
    description: str = "rows that lack a part of their story",
    cure: str = "Correct or delete such rows.",
    max_share: float = 0.05,
) -> Generator[Row, None, None]:
    """Yields the whole rows and counts the others. Too many of those suggest a misread file."""
    first, skipped, total = "", 0, 0
    with suppress(GeneratorExit):  # a caller that has had enough stories still gets the count
        for total, row in enumerate(rows, start=1):
            if not isinstance(row, Incomplete):
                yield row
                continue
            first, skipped = first or row.problem, skipped + 1
            if skipped > max_share * max(total, _MIN_ROWS_CHECKED):
                break
        if skipped > max_share * total:
            raise StoryrayError(
                f"{first}. {cure} At most {100 * max_share:g}% can be left out, and there are "
                f"{skipped} among the first {total}."
            )
    if skipped:
        log.warning(f"Left out {skipped} of {total} {description}. The first is {first}.")
