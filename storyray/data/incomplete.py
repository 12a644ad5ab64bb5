"""Leaving out the few rows of a file that lack a part of their story."""

import logging
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass

from storyray.data.story import Story
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)

_ROWS_THAT_DECIDE = 10_000


@dataclass(frozen=True)
class Incomplete:
    """What a reader gives in place of a story that has a part missing."""

    problem: str
    """The file, the row and what is missing."""


def leave_out(
    rows: Iterable[Story | Incomplete],
    described: str = "rows that lack a part of their story",
    cure: str = "Correct or delete such rows.",
    share: float = 0.05,
) -> Generator[Story, None, None]:
    """The stories, with a count of the rest. More than `share` suggest that the file is misread."""
    first, left, total = "", 0, 0
    with suppress(GeneratorExit):  # a caller that has had enough stories still gets the count
        for total, row in enumerate(rows, start=1):
            if isinstance(row, Story):
                yield row
                continue
            first, left = first or row.problem, left + 1
            if left > share * max(total, _ROWS_THAT_DECIDE):
                break
        if left > share * total:
            raise StoryrayError(
                f"{first}. {cure} At most {100 * share:g}% can be left out, and there are {left} "
                f"among the first {total}."
            )
    if left:
        log.warning(f"Left out {left} of {total} {described}. The first is {first}.")
