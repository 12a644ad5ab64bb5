"""Reads the rows of any table as stories, and asks where its columns are ambiguous."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from statistics import fmean
from typing import Any

from storyray.data.incomplete import Incomplete
from storyray.data.layouts import EXPECTED, Layout, MissingColumn, as_typed, listing
from storyray.data.prose import END_OF_TEXT, is_finished
from storyray.data.rows import cell_at, raw_text, read_row, text_of
from storyray.data.rules import Reading
from storyray.data.story import Story
from storyray.errors import StoryrayError

Row = tuple[str, tuple[str, ...], Sequence[Any]]  # its origin, its columns and its cells
_LaidOut = tuple[str, Layout | MissingColumn, Sequence[Any]]

_SAMPLE_ROWS = 100


def read_table(rows: Iterable[Row], reading: Reading) -> Iterator[Story | Incomplete]:
    """Reads rows, each of which may have its own columns. The first few must be unambiguous."""
    laid_out = _with_layouts(rows, reading)
    first = list(islice(laid_out, 1 if reading.first_version else _SAMPLE_ROWS))
    if first and not reading.first_version:
        _require_clear(first, reading)
    laid_out = chain(first, laid_out)
    for origin, layout, row in _grouped(laid_out) if reading.settings.columns.group else laid_out:
        if isinstance(layout, MissingColumn):  # many programs write no key for an empty cell
            yield Incomplete(f"{origin}{layout}".removesuffix("."))
        elif not layout.has_story:
            yield Incomplete(f"{origin}: no story among the columns {listing(layout.columns)}")
        elif reading.first_version:
            yield read_row(layout, row, origin, reading)
        elif layout.is_context_only and reading.ending and not layout.has_ending:
            yield Incomplete(f"{origin}: the context has no ending")
        else:
            if layout.possible_parts:
                _require_no_unread_part(layout, row, origin, reading)
            for each in _divided(layout, row):
                yield read_row(layout, each, origin, reading)


def _with_layouts(rows: Iterable[Row], reading: Reading) -> Iterator[_LaidOut]:
    @lru_cache(maxsize=64)
    def layout_of(columns: tuple[str, ...]) -> Layout | MissingColumn:
        try:
            return Layout.of(columns, reading)
        except MissingColumn as error:
            return error

    for origin, columns, row in rows:
        try:
            yield origin, layout_of(columns), row
        except StoryrayError as error:
            raise StoryrayError(f"{origin}{error}") from None


def _divided(layout: Layout, row: Sequence[Any]) -> list[Sequence[Any]]:
    """Returns a row for each story, since end-of-text tokens may separate several in one cell."""
    text = cell_at(row, layout.text)
    if layout.text is None or not isinstance(text, str) or not ("<" in text or "[" in text):
        return [row]
    texts = list(filter(str.strip, END_OF_TEXT.split(text))) or [""]
    return [[*row[: layout.text], text, *row[layout.text + 1 :]] for text in texts]


def _grouped(rows: Iterable[_LaidOut]) -> Iterator[_LaidOut]:
    """Joins each group's texts, as paragraphs, into its first row. It holds all rows in memory."""
    groups: dict[str, tuple[str, Layout, list[Any], list[tuple[str, str]]]] = {}
    key = ""
    for origin, layout, row in rows:
        if isinstance(layout, MissingColumn) or not layout.has_story:
            yield origin, layout, row
            continue
        if layout.text is None or layout.has_ending:
            raise StoryrayError(
                f"{origin}: data.columns.group joins the rows of one column of text. Name that "
                "with data.columns.text=COLUMN."
            )
        # A spreadsheet's merged cell has its value only in its first row.
        key = text_of(row[layout.group or 0], "the group", origin) or key
        position = str(cell_at(row, layout.position))
        texts = groups.setdefault(key, (origin, layout, list(row), []))[3]
        texts.append((position, raw_text(row[layout.text], "the text", origin)))
    for origin, layout, first, texts in groups.values():
        if all(re.fullmatch(r"\d{1,9}", position) for position, _ in texts):
            positions = {int(position) for position, _ in texts}
            if len(positions) == len(texts):  # or they count the lines of each page
                texts.sort(key=lambda each: int(each[0]))
        first[layout.text or 0] = "\n\n".join(text for _, text in texts)
        yield origin, layout, first


def _require_clear(sample: Sequence[_LaidOut], reading: Reading) -> None:
    """Refuses a table that could be read in two ways, and names the setting that chooses."""
    layouts = [layout for _, layout, _ in sample if isinstance(layout, Layout)]
    if not layouts:
        raise StoryrayError(f"{sample[0][0]}{sample[0][1]}")
    layout = max(
        layouts, key=lambda each: (each.has_story, not each.is_context_only, each.has_ending)
    )
    origin = next(origin for origin, each, _ in sample if each is layout)
    table = _Sample(layout, [row for _, each, row in sample if each is layout], origin, reading)
    for doubt in (table.no_story, table.no_ending, table.labels, table.parts_of_stories):
        if message := doubt():
            raise StoryrayError(f"{origin}: {message}")


class _Sample:
    """The first rows of a table. Each public method describes a doubt about them, if it has one."""

    def __init__(
        self, layout: Layout, rows: Sequence[Sequence[Any]], origin: str, reading: Reading
    ) -> None:
        self._layout, self._rows, self._origin, self._reading = layout, rows, origin, reading
        self._chosen = reading.settings.columns

    def no_story(self) -> str | None:
        if self._layout.has_story:
            return None
        names = [self._name(index) for index in self._prose_columns()]
        if self._layout.ending is not None:
            cure = (
                f"Set data.columns.context={(*names, 'COLUMN')[0]} if it comes before the ending."
            )
        elif len(names) > 1:
            cure = (
                f"Set data.columns.context={names[0]} data.columns.ending={names[-1]} if those are "
                "a context and its ending, or data.columns.text=COLUMN for a whole story."
            )
        else:
            cure = f"Set data.columns.text={(*names, 'COLUMN')[0]} if it holds the story."
        return f"no story among the columns {listing(self._layout.columns)}. {cure} {EXPECTED}"

    def no_ending(self) -> str | None:
        layout = self._layout
        if layout.has_ending or not (layout.is_context_only and self._reading.ending):
            return None
        context, others = self._name(layout.context), self._prose_columns()
        endings = [f"data.columns.ending={self._name(index)}" for index in others]
        return (
            f"there is a context, and it is not clear which column is its ending. Set "
            f"{' or '.join(endings) or 'data.columns.ending=COLUMN'} to name it, or "
            f"data.columns.text={context} if that holds the whole story."
        )

    def labels(self) -> str | None:
        layout = self._layout
        texts = self._texts(layout.ending)
        if self._chosen.ending or not texts:
            return None
        words, repeats = fmean(len(text.split()) for text in texts), len(set(texts)) / len(texts)
        if fmean(map(is_finished, texts)) >= 0.5:
            is_label = words == 1 and len(set(texts)) > 1 and repeats <= 0.5
        else:
            is_label = words <= 3 or repeats <= 0.5
        if not is_label:
            return None
        ending, story = self._name(layout.ending), (layout.text, layout.context)
        whole = next((index for index in story if index is not None), None)
        cure = "Rename it" if whole is None else f"Set data.columns.text={self._name(whole)}"
        return (
            f"the column {ending} holds {texts[0][:40]!r}, which looks like a label. {cure} if the "
            f"story is whole without it, or set data.columns.ending={ending} if it is the ending."
        )

    def parts_of_stories(self) -> str | None:
        layout = self._layout
        chosen = self._chosen
        if not self._reading.ending or chosen.group or layout.has_ending:
            return None
        if layout.context is not None or not (texts := self._texts(layout.text)):
            return None
        stories = (read_row(layout, row, self._origin, self._reading) for row in self._rows)
        single = fmean(isinstance(s, Story) and len(s.sentences) == 1 for s in stories) > 0.5
        for index in (*layout.possible_groups, *(layout.unread if single else ())):
            values = self._texts(index)
            if single and values:  # a merged cell leaves the rest of its rows empty
                values += values[:1] * (len(texts) - len(values))
            repeats = 0 < len(set(values)) <= len(values) / 2 and len(set(texts)) > len(texts) / 2
            if repeats and (single or (len(set(values)) > 1 and not chosen.text)):
                alone = f", or data.columns.text={self._name(layout.text)} if each row is a story"
                return (
                    f"rows share their {self._name(index)}, so they may be parts of one story. Set "
                    f"data.columns.group={self._name(index)} to join them{'' if single else alone}."
                )
        if single and not chosen.text:
            return (
                f"most rows have only one sentence, such as {texts[0][:60]!r}. Set "
                "data.columns.group=COLUMN to join the rows that share that column's value, or "
                f"data.columns.text={self._name(layout.text)} to leave such rows out."
            )
        return None

    def _name(self, index: int | None) -> str:
        return as_typed(self._layout.columns[index or 0])

    def _texts(self, index: int | None) -> list[str]:
        cells = (cell_at(row, index) for row in self._rows)
        texts = (str(cell).strip() for cell in cells if isinstance(cell, str | int))
        return [text for text in (END_OF_TEXT.sub("", text).strip() for text in texts) if text]

    def _prose_columns(self) -> list[int]:
        """Returns the unread columns that hold sentences, or else the one with the most words."""
        texts = {index: self._texts(index) for index in self._layout.unread}
        words = {n: fmean(len(text.split()) for text in each) for n, each in texts.items() if each}
        prose = [n for n in words if words[n] > 1 and fmean(map(is_finished, texts[n])) >= 0.5]
        return prose or sorted((n for n in words if words[n] > 1), key=words.__getitem__)[-1:]


def _require_no_unread_part(
    layout: Layout, row: Sequence[Any], origin: str, reading: Reading
) -> None:
    chosen = reading.settings.columns
    if chosen.text or (chosen.context and layout.is_context_only):
        return
    for role, index in layout.possible_parts:
        cell = cell_at(row, index)
        if isinstance(cell, str) and " " in cell and is_finished(cell.strip()):
            name, ignore = layout.columns[index], "rename it 'notes'"
            if layout.text is not None:
                ignore = f"data.columns.text={as_typed(layout.columns[layout.text])}"
            raise StoryrayError(
                f"{origin}: the column {name!r} holds a sentence, and would not be read. Set "
                f"data.columns.{role}={as_typed(name)} if it is the {role}, or {ignore} if it is "
                "no part of the story."
            )
