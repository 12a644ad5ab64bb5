"""Reads JSON Lines and JSON arrays a record at a time, so that a file can be of any size."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from storyray.data import story
from storyray.errors import StoryrayError

_AHEAD = story.MAX_ROW_CHARACTERS + 100  # so that only an overlong record is ever cut short
_MAX_DOCUMENT_CHARACTERS = 50_000_000
_PUNCTUATION = re.compile(r"\s*(\[\s*\]|.?)\s*")


def json_document(file: TextIO, name: str) -> dict[str, Any] | None:
    """Returns a file that is one JSON object, which has to be loaded whole. Otherwise None."""
    text = file.read(_AHEAD)
    file.seek(0)
    if not text.lstrip().startswith("{") or re.match(r"\s*\{.*\}\s*\n\s*\ufeff?\{", text):
        return None
    if len(text := file.read(_MAX_DOCUMENT_CHARACTERS + 1)) > _MAX_DOCUMENT_CHARACTERS:
        raise StoryrayError(
            f"{name}, line 1: the object runs on beyond the limit of {_MAX_DOCUMENT_CHARACTERS:,} "
            "characters. Save an array of records, or JSON Lines."
        )
    story.require_decoded(text, name)
    try:
        return dict(json.loads(text))
    except (RecursionError, ValueError) as error:
        raise _invalid(error, f"{name}, line {getattr(error, 'lineno', 1)}") from None


def json_records(file: TextIO, name: str, whole: bool) -> Iterator[tuple[str, Any]]:
    """Yields each record with its origin. `whole` says that the file is named as one array."""
    start = file.read(_AHEAD).lstrip()
    file.seek(0)
    if re.match(r"\{[ \t]*\n", start):
        raise StoryrayError(
            f"{name}, line 1: a record runs over several lines. Save one array of records, or "
            "JSON Lines with one on each line."
        )
    # A line of JSON Lines can be an array too, of sentences. A whole file is one of records.
    if re.match(r"\[\{.*\}\]\s*\n\[", start):  # or of chat messages
        return _lines(file, name)
    if re.match(r"\[\s*[\[{\]]|\[[ \t]*\n", start) or (
        whole and start.startswith("[") and not re.search(r"\n[ \t]*\[", start)
    ):
        return _array_items(file, name)
    return _lines(file, name)


def _lines(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(story.bounded_lines(file), start=1):
        origin = f"{name}, line {number}"
        story.require_short_row(len(line), origin)
        story.require_decoded(line, origin)
        if text := line.lstrip("\ufeff").rstrip():
            try:
                yield origin, json.loads(text)
            except (RecursionError, ValueError) as error:
                raise _invalid(error, origin) from None


def _array_items(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    decoder, text, start, lines_passed = json.JSONDecoder(), "", 0, 0
    for number in count(1):
        if len(text) - start < _AHEAD and (more := file.read(_AHEAD)):
            lines_passed += text.count("\n", 0, start)
            text, start = text[start:] + more, 0
        origin, separator = f"{name}, row {number}", _PUNCTUATION.match(text, start)
        assert separator is not None
        try:
            if separator[1].endswith("]") and separator.end() == len(text):
                return
            if separator[1] != ("[" if number == 1 else ","):
                raise json.JSONDecodeError("Expecting ',' or a last ']'", text, separator.start(1))
            record, end = decoder.raw_decode(text, separator.end())
        except json.JSONDecodeError as error:
            reached = len(text) if error.msg.startswith("Unterminated") else error.pos
            story.require_short_row(reached - start, origin)
            raise _invalid(error, f"{name}, line {lines_passed + error.lineno}") from None
        except (RecursionError, ValueError) as error:
            raise _invalid(error, origin) from None
        story.require_short_row(end - start, origin)
        story.require_decoded(text[start:end], origin)
        yield origin, record
        start = end


def _invalid(error: Exception, origin: str) -> StoryrayError:
    if isinstance(error, json.JSONDecodeError):
        return StoryrayError(f"{origin}: not valid JSON ({error.msg}).")
    return StoryrayError(f"{origin}: nested too deeply, or a number too long.")
