"""Reads the tables in an Excel workbook."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from storyray.errors import StoryrayError

Cells = tuple[str, list[str]]  # a row's origin and its cells

_MAX_COLUMNS, _HEADER_SEARCH_ROWS = 256, 1000


def workbook_tables(
    file: BinaryIO | Path, name: str, recognise: Callable[[str], object], max_megabytes: int
) -> Iterator[tuple[str, Iterator[Cells]]]:
    """Yields the name and the rows, from its header on, of each sheet with a recognised column."""
    import openpyxl

    with _reading(name), zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist()) > max_megabytes * 10**6:
            raise StoryrayError(
                f"{name}: it unpacks to more than the limit of {max_megabytes} MB. Save its sheets "
                "as CSV."
            )
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    with closing(book):
        for sheet in book.worksheets:
            first = list(islice(rows := _filled_rows(name, sheet), _HEADER_SEARCH_ROWS))
            known = [sum(bool(cell and recognise(cell)) for cell in cells) for _, cells in first]
            if any(known):
                yield sheet.title, chain(first[known.index(max(known)) :], rows)


def _filled_rows(name: str, sheet: Any) -> Iterator[Cells]:
    """Yields the non-empty rows, within bounds: one far-off cell implies billions of empty ones."""
    from openpyxl.utils.escape import unescape

    with _reading(name):
        rows = sheet.iter_rows(max_row=2**20, max_col=_MAX_COLUMNS, values_only=True)
        for number, row in enumerate(rows, start=1):
            if row.count(None) < len(row):
                cells = ["" if cell is None else unescape(str(cell)) for cell in row]
                yield f"{name}, {sheet.title} row {number}", cells


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError):
        raise StoryrayError(f"{name}: this is not an Excel workbook, or it is damaged.") from None
