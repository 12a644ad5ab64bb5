"""Reads stories from records with named and typed fields, as JSON and Parquet have."""

import logging
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, BinaryIO

from storyray.data.incomplete import Incomplete
from storyray.data.layouts import Layout, MissingColumn, role_of
from storyray.data.sentences import SentenceSplitter
from storyray.data.story import MAX_ROW_CHARACTERS, Story, require_short_row
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)


def read_records(
    records: Iterable[tuple[str, Any]], split_text: SentenceSplitter
) -> Iterator[Story | Incomplete]:
    """Reads pairs of an origin and a record. Records that hold nothing are left out and counted."""
    first, empty = "", 0
    try:
        for origin, record in records:
            fields = record if isinstance(record, dict) else {"story": record}
            if all(value in (None, "", []) for value in fields.values()):
                first, empty = first or origin, empty + 1
                continue
            try:
                layout = _layout(tuple(fields))
            except MissingColumn as error:  # many programs write no key for an empty cell
                yield Incomplete(f"{origin}{error}".removesuffix("."))
            except StoryrayError as error:
                raise StoryrayError(f"{origin}{error}") from None
            else:
                yield layout.story(list(fields.values()), origin, split_text)
    finally:  # also when the caller has had enough stories
        if empty:
            log.warning(f"Left out {empty} records that hold nothing. The first is {first}.")


def parquet_records(file: BinaryIO, name: str) -> Iterator[tuple[str, Any]]:
    """Yields each row with its origin. Columns that are no part of a story are never loaded."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        # A date is never part of a story, and Python cannot hold every one that Arrow can.
        columns = [f.name for f in table.schema_arrow if not pa.types.is_temporal(f.type)]
        if any(map(role_of, columns)):
            columns = [columns[index] for index in Layout.of(columns, name).indices]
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


@lru_cache(maxsize=16)
def _layout(columns: tuple[str, ...]) -> Layout:
    return Layout.of(columns, origin="")
