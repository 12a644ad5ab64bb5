"""Reads CSV and TSV files, as spreadsheets and people save them."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from storyray.data.incomplete import Incomplete
from storyray.data.layouts import EXPECTED, Layout, plain_name, role_of
from storyray.data.sentences import SentenceSplitter, is_terminated
from storyray.data.story import Story, bounded_lines, require_decoded, require_short_row
from storyray.errors import StoryrayError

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


def find_header(
    file: TextIO, name: str, recognise: Callable[[str], object] = role_of
) -> Header | None:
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


def read_delimited(
    file: TextIO, name: str, split_text: SentenceSplitter
) -> Iterator[Story | Incomplete]:
    header = find_header(file, name)
    if header is None:
        first = next((line.strip() for line in bounded_lines(file) if line.strip()), None)
        if first is None:
            return
        raise StoryrayError(f"{name}, line 1: no header found in {first[:80]!r}. {EXPECTED}")
    layout = Layout.of(header.columns, f"{name}, line {header.line}")
    width = max(index for index, column in enumerate(header.columns, start=1) if column.strip())
    names = list(map(plain_name, header.columns))
    for origin, row in read_rows(file, name, header):
        cells = [cell.strip().lstrip("\ufeff") for cell in row]
        if not any(cells) or repeats_header(names, cells, origin):
            continue
        if not layout.width <= len(row) <= len(header.columns) or any(cells[width:]):
            cure = (
                "For a shorter story, leave its last cells empty"
                if len(row) < layout.width
                else f"Quote a sentence that has {header.separator!r}, and end no row with one"
            )
            raise StoryrayError(f"{origin}: {len(row)} cells under {width} columns. {cure}.")
        yield layout.story(row, origin, split_text)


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
