"""Reads CSV and TSV files and workbooks, as spreadsheets and people save them."""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import BinaryIO, TextIO

from storyray.data.incomplete import Incomplete
from storyray.data.layouts import EXPECTED, Layout, plain_name, role_of
from storyray.data.records import in_split
from storyray.data.rules import Reading, split_named
from storyray.data.sentences import is_terminated
from storyray.data.story import Story, bounded_lines, require_decoded, require_short_row
from storyray.data.tables import Row, read_table
from storyray.data.workbooks import Cells, workbook_tables
from storyray.errors import StoryrayError

_MAX_WORKBOOK_MB = 1000
_HEADER_SEARCH_LINES = 30
_MAX_HEADER_LINES = 5  # a spreadsheet's cell can hold a line break
_NO_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Header:
    line: int
    """The number of the header's last line."""
    separator: str
    columns: list[str]
    known: int
    """How many of the column names are recognised."""

    @property
    def is_row_of_names(self) -> bool:
        filled = [column for column in self.columns if column.strip()]
        return len(filled) > 1 and not any(" " in c.strip() and is_terminated(c) for c in filled)

    @property
    def is_clearly_a_table(self) -> bool:
        """Whether the line is too like a header to be a title, or a line of a plain story."""
        terse = self.is_row_of_names and all(len(column.split()) < 2 for column in self.columns)
        return self.known > 1 or self.separator == "\t" or terse


def find_header(file: TextIO, name: str, recognise: Callable[[str], object]) -> Header | None:
    """Finds the early line, and the separator, that give the most recognised column names."""
    lines = [line[:10_000] for line in islice(bounded_lines(file), _HEADER_SEARCH_LINES)]
    headers = []
    for start, line in enumerate(lines):
        require_decoded(line, f"{name}, line {start + 1}")
        for separator in (_NO_SEPARATOR, ",", "\t", ";", "|"):
            ahead = lines[start : start + _MAX_HEADER_LINES]
            columns = next(reader := csv.reader(ahead, delimiter=separator, skipinitialspace=True))
            known = sum(bool(recognise(column)) for column in columns)
            headers.append(Header(start + reader.line_num, separator, columns, known))
    file.seek(0)
    # Of lines that tie, the first wins, unless it is a title and a later one looks like a header.
    headers.sort(key=lambda h: (-h.known, not h.is_row_of_names, h.line, -len(h.columns)))
    return headers[0] if headers and headers[0].known else None


def read_delimited(file: TextIO, name: str, reading: Reading) -> Iterator[Story | Incomplete]:
    header = find_header(file, name, partial(role_of, reading=reading))
    if (header := header or find_header(file, name, _could_be_a_name)) is None:
        first = next((line.strip() for line in bounded_lines(file) if line.strip()), None)
        if first is None:
            return iter(())
        raise StoryrayError(f"{name}, line 1: no header found in {first[:80]!r}. {EXPECTED}")
    first_row = (f"{name}, line {header.line}", header.columns)
    quoting = f"Quote a sentence that has {header.separator!r}, and end no row with one"
    return read_table(_under(first_row, read_rows(file, name, header), reading, quoting), reading)


def read_workbook(file: BinaryIO, name: str, reading: Reading) -> Iterator[Story | Incomplete]:
    """Reads every sheet that has a story's columns. A sheet's name may be that of a split."""
    for recognise in (partial(role_of, reading=reading), _could_be_a_name):
        found = False
        for sheet, cells in workbook_tables(file, name, recognise, _MAX_WORKBOOK_MB):
            found, rows = True, _under(next(cells), cells, reading, "Give every column a name")
            yield from in_split(read_table(rows, reading), split_named(sheet))
        if found:
            return


def _could_be_a_name(cell: str) -> bool:
    return (
        0 < len(cell.split()) < 4 and cell.strip()[0].isalpha() and not is_terminated(cell.strip())
    )


def _under(header: Cells, rows: Iterable[Cells], reading: Reading, if_wide: str) -> Iterator[Row]:
    """Yields the rows of stories. `if_wide` is the cure for a row with too many cells."""
    where, columns = header[0], tuple(column.strip() for column in header[1])
    layout, names = Layout.of(columns, reading, where), list(map(plain_name, columns))
    width = max(index for index, column in enumerate(columns, start=1) if column)
    for origin, row in rows:
        cells = [cell.strip().lstrip("\ufeff") for cell in row]
        if not any(cells) or repeats_header(names, cells, origin):
            continue
        fits = layout.width <= len(row) <= len(columns) and not any(cells[width:])
        if layout.has_story and not fits:
            short = len(row) < layout.width
            cure = "For a shorter story, leave its last cells empty" if short else if_wide
            raise StoryrayError(f"{origin}: {len(row)} cells under {width} columns. {cure}.")
        yield origin, columns, row


def repeats_header(header: list[str], cells: list[str], origin: str) -> bool:
    """Whether a row repeats the `plain_name`s in `header`, as happens when files are joined."""
    if plain_name(next(filter(None, cells), "")) not in ("", *header):  # settles nearly every row
        return False
    names, again = (list(filter(None, row)) for row in (header, map(plain_name, cells)))
    if again != names and sorted(again) == sorted(names):
        raise StoryrayError(
            f"{origin}: the header comes again, with its columns in another order. Keep the parts "
            "as separate files, and give their folder."
        )
    return again == names


def read_rows(file: TextIO, name: str, header: Header) -> Iterator[tuple[str, list[str]]]:
    """Yields the origin and the cells of each row under the header."""
    return _rows(file, name, header, _is_quoted(file, name, header))


def _is_quoted(file: TextIO, name: str, header: Header) -> bool:
    """Whether cells are quoted. Spreadsheets quote them, but scripts that write TSV do not."""
    if header.separator != "\t":
        return True
    try:
        return all("\t" not in "".join(row) for _, row in _rows(file, name, header, quoted=True))
    except StoryrayError:
        return False


def _rows(file: TextIO, name: str, header: Header, quoted: bool) -> Iterator[tuple[str, list[str]]]:
    line, size = header.line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size  # of the row so far, whose quoted cells may hold line breaks
        for text in islice(bounded_lines(file), header.line, None):
            size += len(text)
            require_short_row(size, f"{name}, line {line}")
            yield text

    file.seek(0)
    reader = csv.reader(
        lines(),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for row in reader:
            yield f"{name}, line {line}", row
            line, size = header.line + reader.line_num + 1, 0
    except csv.Error:
        raise StoryrayError(
            f"{name}, line {line}: a quote is unclosed or out of place, or a cell is too long. "
            "Inside a quoted cell, write each quote twice."
        ) from None
