"""Reads stories from records with named and typed fields: JSON, Parquet and objects in memory."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, BinaryIO

from storyray.data.incomplete import Incomplete
from storyray.data.layouts import Layout, plain_name, role_of
from storyray.data.rules import Reading, is_split_name, split_named
from storyray.data.sentences import joined
from storyray.data.story import MAX_ROW_CHARACTERS, Story, require_short_row
from storyray.data.tables import Row, read_table
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)


def read_records(
    records: Iterable[tuple[str, Any]], reading: Reading
) -> Iterator[Story | Incomplete]:
    """Reads pairs of an origin and a record. Records that hold nothing are left out and counted."""
    first, empty = "", 0

    def rows() -> Iterator[Row]:
        nonlocal first, empty
        for origin, record in records:
            fields = record if isinstance(record, dict) else {"story": record}
            if any(cell not in (None, "", []) for cell in fields.values()):
                yield origin, tuple(fields), list(fields.values())
            else:
                first, empty = first or origin, empty + 1

    try:
        yield from read_table(rows(), reading)
    finally:  # also when the caller has had enough stories
        if empty:
            log.warning(f"Left out {empty} records that hold nothing. The first is {first}.")


def read_object(data: Any, name: str, reading: Reading) -> Iterator[Story | Incomplete]:
    """Reads a data frame, any iterable of records, or a mapping of splits or of columns."""
    if hasattr(data, "to_dicts"):  # Polars
        data = data.to_dicts()
    elif hasattr(data, "to_pylist"):  # Arrow
        data = data.to_pylist()
    elif hasattr(data, "itertuples"):  # pandas
        data = data.to_dict("records")
    elif isinstance(data, Mapping):
        if data and all(is_split_name(str(key)) for key in data):
            for key, part in data.items():
                stories = read_object(part, f"{name}, {key}", reading)
                yield from in_split(stories, split_named(key))
            return
        data = _records_in(data, name, reading)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise StoryrayError(f"{name}: expected a list of stories, not a {type(data).__name__}.")
    for are_read, items in groupby(enumerate(data, 1), lambda each: isinstance(each[1], Story)):
        if are_read:
            yield from (story for _, story in items)
        else:
            records = ((f"{name}, row {number}", _plain(item)) for number, item in items)
            yield from read_records(records, reading)


def as_record(story: Story) -> dict[str, Any]:
    """Returns a whole story as a record that is read back as the same story."""
    *context, ending = story.sentences
    parts: dict[str, Any] = {"context": joined(context), "ending": ending}
    if story.candidates:
        right = story.answer and story.candidates[story.answer - 1]
        parts = {"context": joined(story.sentences), "ending": right}
        parts |= {"candidates": list(story.candidates), "answer": story.answer}
    return {"sentences": list(story.sentences), **parts} | (
        {"split": story.split} if story.split else {}
    )


def in_split(stories: Iterable[Story | Incomplete], split: str) -> Iterator[Story | Incomplete]:
    """Assigns `split` to the stories. Those that a column has held out stay where they are."""
    for story in stories:
        moves = split and isinstance(story, Story) and story.split in ("", "training")
        yield replace(story, split=split) if moves and isinstance(story, Story) else story


def _records_in(data: Mapping[Any, Any], name: str, reading: Reading) -> Iterable[Any]:
    """Returns the records of a mapping that holds columns, wraps a list, or is itself a record."""
    if {"columns", "data"} <= data.keys():  # as pandas saves with orient="split"
        return [dict(zip(data["columns"], row, strict=False)) for row in data["data"]]
    columns = {
        str(key): list(values.values()) if isinstance(values, Mapping) else _plain(values)
        for key, values in data.items()
        if isinstance(values, Iterable) and not isinstance(values, str)
    }
    known = [key for key in map(str, data) if role_of(key, reading)]
    lists = [values for key, values in data.items() if isinstance(values, list)]
    if not known and len(lists) == 1:
        return lists[0]
    inner = (str(key) for each in data.values() if isinstance(each, Mapping) for key in each)
    if not known and any(role_of(key, reading) for key in inner):  # records under their ids
        return data.values()
    if (
        not columns
        or not all(key in columns for key in known)
        or _is_one_story(columns, known, reading)
    ):
        return [data]
    if len({len(columns[key]) for key in known}) > 1:
        raise StoryrayError(f"{name}: its columns {', '.join(known)} differ in length.")
    length = len(columns[known[0]]) if known else max(map(len, columns.values()))
    columns = {key: values for key, values in columns.items() if len(values) == length}
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _is_one_story(columns: Mapping[str, list[Any]], known: list[str], reading: Reading) -> bool:
    """Whether the lists are the sentences or the messages of a record, and not its columns."""
    cells = [cell for key in known for cell in columns[key][:100]]
    if any(isinstance(cell, Mapping) for cell in cells):
        return True
    if len(known) != 1 or plain_name(known[0]) in ("context", "prompt"):
        return False
    several = sum(not isinstance(c, str) or len(reading.split_text(c)) > 1 for c in cells)
    return 2 * several < len(cells) and not reading.settings.columns.group


def _plain(value: Any) -> Any:
    """Turns arrays, tuples and other mappings into the lists and dicts that JSON would give."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(cell) for key, cell in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def parquet_records(file: BinaryIO, name: str, reading: Reading) -> Iterator[tuple[str, Any]]:
    """Yields each row with its origin. Columns that are no part of a story are never loaded."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        # A date is never part of a story, and Python cannot hold every one that Arrow can.
        columns = [f.name for f in table.schema_arrow if not pa.types.is_temporal(f.type)]
        if not reading.keep_columns:
            columns = [columns[index] for index in Layout.of(columns, reading, name).needed]
        rows_read = 0
        for batch in table.iter_batches(batch_size=256, columns=columns):
            if batch.nbytes > MAX_ROW_CHARACTERS:
                for row in range(len(batch)):
                    origin = f"{name}, row {rows_read + row + 1}"
                    require_short_row(batch.slice(row, 1).nbytes, origin)
            yield from numbered(batch.to_pylist(), name, rows_read + 1)
            rows_read += len(batch)
    except MemoryError:
        raise StoryrayError(
            f"{name}: its rows are too large to load. Are several stories run together?"
        ) from None
    except pa.ArrowException as error:
        raise StoryrayError(f"{name}: not a readable Parquet file ({error}).") from None


def numbered(records: Iterable[Any], name: str, first: int = 1) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, first))
