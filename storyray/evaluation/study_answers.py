"""Reads the sheets that raters filled in, in the forms in which spreadsheet programs save them."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from storyray.data.delimited import find_header, read_rows, repeats_header
from storyray.data.layouts import plain_name
from storyray.data.workbooks import workbook_tables
from storyray.errors import StoryrayError
from storyray.evaluation.study_questions import Answer, Question, Texts
from storyray.evaluation.study_sheets import unescape_formula

_READABLE = (".csv", ".tsv", ".txt", ".xlsx")
_UNREADABLE = (".xls", ".xlsm", ".ods", ".numbers")
_MAX_WORKBOOK_MB = 64

Row = tuple[str, list[str]]  # its origin (file and line) and its cells
Cell = tuple[str, str, str, str]  # its origin, item, column and text


def read_answers(items: Mapping[str, Question], paths: Sequence[Path]) -> list[Answer]:
    """Reads the answers in files and folders of sheets."""
    answers: dict[tuple[str, str], tuple[str, str]] = {}
    questions = _answer_columns(items)
    tables = (table for path in paths for table in _tables(path, questions))
    cells = (cell for table in tables for cell in _read_table(table, questions))
    for origin, item, column, text in cells:
        if item not in items:
            raise StoryrayError(
                f"{origin}: this study has no item {item[:40]!r}. "
                "Is the row a total, was the item changed, or is the sheet from another study?"
            )
        # Concatenated sheets may have one header for both kinds of item.
        columns = items[item].columns
        column = column if column in columns else next(iter(columns))
        answer = columns[column].parse(text, origin)
        first, where = answers.setdefault((item, column), (answer, origin))
        if first != answer:
            raise StoryrayError(
                f"{origin}: item {item} is answered {answer!r}, and {first!r} in {where}. "
                "Each rater needs their own sheets, and only one version of each."
            )
    return [Answer(item, column, answer) for (item, column), (answer, _) in answers.items()]


def read_texts(items: Mapping[str, Question], path: Path) -> dict[str, Texts]:
    """Reads the texts that the sheets show, leaving out any that were spoiled in saving."""
    found = {}
    for table in _tables(path, _answer_columns(items)):
        names = [plain_name(cell) for cell in next(table)[1]]
        for _, row in table:
            tidy = (unicodedata.normalize("NFC", cell).strip() for cell in row)
            cells = dict(zip(names, tidy, strict=False))
            if question := items.get(item := _plain_cell(cells.get("item", "")).upper()):
                texts = {c: unescape_formula(cells.get(plain_name(c), "")) for c in question.shown}
                if all(text and "\ufffd" not in text for text in texts.values()):
                    found[item] = texts
    return found


def _answer_columns(items: Mapping[str, Question]) -> list[str]:
    return list(dict.fromkeys(column for item in items.values() for column in item.columns))


def _plain_cell(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().lstrip("'\ufeff")


def _tables(path: Path, questions: Sequence[str]) -> Iterator[Iterator[Row]]:
    """Yields the tables of a file or a folder. Each one's first row is its header."""

    def is_known(column: str) -> bool:
        return plain_name(column) in ("item", *questions)

    for file in _sheet_files(path):
        try:
            read = _workbook_tables if file.suffix.lower() == ".xlsx" else _delimited_tables
            if (first := next(tables := read(file, is_known), None)) is None:
                raise StoryrayError(
                    f"{file}: no header with the columns item, and {' or '.join(questions)}."
                )
            yield from chain([first], tables)
        except OSError as error:
            raise StoryrayError(f"{file}: cannot be read ({error.strerror}).") from None


def _sheet_files(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        files = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in _READABLE + _UNREADABLE
            and not file.name.lower().startswith((".", "~$", "instructions"))
        ]
    for file in files:
        if file.suffix.lower() in _UNREADABLE:
            raise StoryrayError(f"{file}: save it as CSV or .xlsx, and move this file away.")
    return files


def _read_table(table: Iterator[Row], questions: Sequence[str]) -> Iterator[Cell]:
    """Yields the filled answer cells of `table`, whose first row is its header."""
    where, header = next(table)
    names = [plain_name(cell) for cell in header]
    answers = [index for index, name in enumerate(names) if name in questions]
    if names.count("item") != 1 or not answers or len(answers) > len(set(names) & set(questions)):
        raise StoryrayError(
            f"{where}: a sheet needs one column item, and one {' or '.join(questions)}."
        )
    for origin, row in table:
        cells = [_plain_cell(cell) for cell in row]
        cells += [""] * len(header)
        if any(cells[len(header) :]):
            raise StoryrayError(f"{origin}: the row has more cells than the header has columns.")
        item = cells[names.index("item")].upper()
        # Concatenated sheets may also repeat this header, or have that of another kind of sheet.
        if not repeats_header(names, cells, origin) and plain_name(item) != "item":
            yield from ((origin, item, names[i], cells[i]) for i in answers if cells[i])


def _delimited_tables(file: Path, is_known: Callable[[str], bool]) -> Iterator[Iterator[Row]]:
    # Bytes that are not UTF-8 do no harm in the stories' text. In an answer they are refused.
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        if header := find_header(text, str(file), is_known):
            first = (f"{file}, line {header.line}", header.columns)
            yield chain([first], read_rows(text, str(file), header))


def _workbook_tables(file: Path, is_known: Callable[[str], bool]) -> Iterator[Iterator[Row]]:
    return (rows for _, rows in workbook_tables(file, str(file), is_known, _MAX_WORKBOOK_MB))
