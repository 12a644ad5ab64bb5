"""Reads the SCHEHERAZADE corpus, where a line is `<id> <sentence>` and `###` ends a group."""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from storyray.data.incomplete import Incomplete
from storyray.data.story import MAX_ROW_CHARACTERS, Story, bounded_lines, clean, require_short_story
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)

_SEPARATOR = re.compile(r"#{3,}")
_ID = re.compile(r"\d+[.):,;]?(?: |$)")
_SAMPLE_GROUPS = 20_000

Lines = list[tuple[str, str]]  # each line's origin and text


def read_story_file(file: TextIO, name: str) -> Iterator[Story | Incomplete]:
    for lines in _groups_without_ids(file, name, labelled=False):
        if empty := [origin for origin, text in lines if not text]:
            yield Incomplete(f"{empty[0]}: the line has an id and no sentence")
        else:
            yield Story(tuple(text for _, text in lines), lines[0][0])


def read_gold_file(file: TextIO, name: str) -> Iterator[tuple[str, ...]]:
    """Yields clusters of sentences that mean the same event. A line `@ label` opens each."""
    if not any(line.lstrip().startswith("@") for line in bounded_lines(file)):
        raise StoryrayError(f"{name}: no line opens a cluster with @. Give the .gold files.")
    empty = 0
    for lines in _groups_without_ids(file, name, labelled=True):
        yield (sentences := tuple(text for _, text in lines if text))
        empty += len(lines) - len(sentences)
    if empty:
        log.warning(f"{name}: left out {empty} lines that have an id and no sentence.")


def _groups_without_ids(file: TextIO, name: str, labelled: bool) -> Iterator[Lines]:
    # The ids say nothing, so a file may leave them out. Then a leading number is part of the text.
    first = islice(_groups(file, name, labelled), _SAMPLE_GROUPS)
    has_ids = sum(1 if _ID.match(text) else -1 for lines in first for _, text in lines) > 0
    for lines in _groups(file, name, labelled):
        yield [(at, _without_id(at, text)) for at, text in lines] if has_ids else lines


def _groups(file: TextIO, name: str, labelled: bool) -> Iterator[Lines]:
    file.seek(0)
    lines: Lines = []
    size = 0
    for number, line in enumerate(bounded_lines(file), start=1):
        text = clean(line, origin := f"{name}, line {number}")
        if _SEPARATOR.fullmatch(text) or (labelled and text.startswith("@")):
            if lines:
                yield lines
            lines, size = [], 0
        elif text:
            lines.append((origin, text))
            size += len(text)
            if not labelled:
                require_short_story(size, lines[0][0])
            elif size > MAX_ROW_CHARACTERS:
                raise StoryrayError(
                    f"{lines[0][0]}: the cluster runs on beyond the limit of "
                    f"{MAX_ROW_CHARACTERS:,} characters. Open each cluster with @."
                )
    if lines:
        yield lines


def _without_id(origin: str, text: str) -> str:
    if not (match := _ID.match(text)):
        raise StoryrayError(
            f"{origin}: {text[:60]!r} is not an id and a sentence, as the file's other lines are."
        )
    return text[match.end() :]
