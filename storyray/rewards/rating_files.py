"""Reads rated endings from JSON Lines, JSON, CSV and TSV files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, TextIO

from storyray.data.delimited import find_header, read_rows, repeats_header
from storyray.data.files import as_text, read_files
from storyray.data.incomplete import Incomplete, leave_out
from storyray.data.json_files import json_records
from storyray.data.layouts import Layout, plain_name
from storyray.data.rows import read_row
from storyray.data.rules import Reading
from storyray.errors import StoryrayError
from storyray.rewards.ratings import RatedEnding
from storyray.storage import public_name

Fields = Sequence[tuple[str, Any]]

_COLUMNS = ("context", "ending", "rating")
_EXPECTED = "Ratings need a context, an ending and a rating, under those names."
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".txt")
_LAYOUT = Layout.of(_COLUMNS[:2], Reading())
# A decimal comma is accepted, unless it could be the mark of a thousand.
_NUMBER = re.compile(r"[+-]?(\d{1,9}(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)([eE](-\d+|\+?0*\d))?")


def read_ratings(data: str) -> list[RatedEnding]:
    """Returns the ratings of a file or a folder. A few rows that lack a part are left out."""
    rows = (row for _, row in read_files(data, (*_JSON, *_TABLES), _read_file))
    if not (ratings := list(leave_out(rows, "rows that lack a context, an ending or a rating"))):
        raise StoryrayError(f"{public_name(data)}: it holds no ratings.")
    return ratings


def _read_file(stream: Any, name: str) -> Iterator[RatedEnding | Incomplete]:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix not in (*_JSON, *_TABLES, ""):
        raise StoryrayError(f"{name}: cannot read ratings from {suffix} files. Use .jsonl or .csv.")
    read = _table_fields if suffix in _TABLES else _json_fields
    return (_rated_ending(fields, origin) for origin, fields in read(as_text(stream), name))


def _json_fields(file: TextIO, name: str) -> Iterator[tuple[str, Fields]]:
    for origin, record in json_records(file, name, whole=name.lower().endswith(".json")):
        if not isinstance(record, dict):
            raise StoryrayError(f"{origin}: this is not a record. {_EXPECTED}")
        yield origin, [(plain_name(key), value) for key, value in record.items()]


def _table_fields(file: TextIO, name: str) -> Iterator[tuple[str, Fields]]:
    if (header := find_header(file, name, lambda column: plain_name(column) in _COLUMNS)) is None:
        raise StoryrayError(f"{name}: no header was found. {_EXPECTED}")
    names = list(map(plain_name, header.columns))
    width = max(index for index, column in enumerate(names, start=1) if column)
    for origin, row in read_rows(file, name, header):
        cells = [cell.strip().lstrip("\ufeff") for cell in row]
        if any(cells[width:]):
            raise StoryrayError(
                f"{origin}: {len(row)} cells under {width} columns. Quote a cell that has "
                f"{header.separator!r}."
            )
        if any(cells) and not repeats_header(names, cells, origin):
            yield origin, list(zip(names, cells, strict=False))


def _rated_ending(fields: Fields, origin: str) -> RatedEnding | Incomplete:
    names, values = [name for name, _ in fields], dict(fields)
    for column in _COLUMNS:
        if names.count(column) > 1:
            raise StoryrayError(f"{origin}: there are two columns named {column}. Rename one.")
        if (value := values.get(column)) in (None, "") or value != value:  # NaN is an empty cell
            return Incomplete(f"{origin}: there is no {column}")
    story = read_row(_LAYOUT, [values["context"], values["ending"]], origin, Reading())
    if isinstance(story, Incomplete):
        return story
    if excess := story.excess:
        raise StoryrayError(f"{origin}: {excess}.")
    *context, ending = story.sentences
    if not context:
        return Incomplete(f"{origin}: there is no context")
    if not _NUMBER.fullmatch(rating := str(values["rating"]).strip()):
        raise StoryrayError(
            f"{origin}: the rating is {rating[:40]!r}. Write it as a number, such as 2 or 2.5."
        )
    by_a_model = str(values.get("modellabelled")).lower() in ("true", "1", "yes")
    return RatedEnding(" ".join(context), ending, float(rating.replace(",", ".")), by_a_model)
