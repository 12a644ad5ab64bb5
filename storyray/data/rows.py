"""Reads one row of a table, by its layout, into a story."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from storyray.data.incomplete import Incomplete
from storyray.data.layouts import Layout, plain_name
from storyray.data.prose import Paragraphs, is_closing_formula, paragraphs_of
from storyray.data.rules import Reading, split_named
from storyray.data.sentences import joined
from storyray.data.story import Story, are_clean, clean
from storyray.errors import StoryrayError

_PRINTED_LIST = re.compile(r"""\[(?:["'].*["']|\{["'].*\})\]""")
_ASSISTANT = ("assistant", "gpt", "model", "bot", "ai")


def read_row(
    layout: Layout, row: Sequence[Any], origin: str, reading: Reading
) -> Story | Incomplete:
    sentences, last_paragraph, ending = _story(layout, row, origin, reading)
    candidates = _candidates(layout, row, origin)
    answer = _answer(layout, row, origin) if candidates else None
    if missing := _missing_part(layout, sentences, ending, candidates):
        # Choices among unanswered items are matched to the rows by their order.
        if candidates and layout.answer is None:
            raise StoryrayError(f"{origin}: {missing} is empty.")
        return Incomplete(f"{origin}: {missing} is empty")
    topic, split, columns = cell_at(row, layout.topic), cell_at(row, layout.split), None
    if reading.keep_columns:
        columns = {layout.columns[index]: cell_at(row, index) for index in layout.unread}
    return Story(
        (*sentences, ending) if ending else tuple(sentences),
        origin,
        candidates,
        answer,
        text_of(topic, "the topic", origin) if isinstance(topic, str | int) else "",
        bool(ending),
        last_paragraph,
        split_named(split) if isinstance(split, str) else "",
        columns,
    )


def cell_at(row: Sequence[Any], index: int | None) -> Any:
    return row[index] if index is not None and index < len(row) else None


def text_of(cell: Any, name: str, origin: str) -> str:
    return clean(cell if isinstance(cell, str) else raw_text(cell, name, origin), origin)


def raw_text(cell: Any, name: str, origin: str) -> str:
    if not isinstance(cell, str | int | float | None):
        raise StoryrayError(f"{origin}: {name} holds a {type(cell).__name__}, not text.")
    return "" if cell is None or cell != cell else str(cell)  # a data frame's empty cell is NaN


def _story(
    layout: Layout, row: Sequence[Any], origin: str, reading: Reading
) -> tuple[list[str], int, str | None]:
    """Returns the sentences, the size of their last paragraph, and any ending that is given."""

    ending, body = None, cell_at(row, layout.text)
    if layout.ending is not None:
        ending = _ending(row[layout.ending], origin, reading)
    if layout.sentences:
        cells = [row[index] for index in layout.sentences]
        paragraphs = [_listed(cells, origin, reading)]
    elif _is_chat(body) and not reading.first_version and ending is None:
        turns = [index for index, turn in enumerate(body) if _speaker(turn) in _ASSISTANT]
        paragraphs = _paragraphs(body[: turns[-1]] if turns else body, "a turn", origin, reading)
        if turns or reading.ending:
            ending = _ending([body[index] for index in turns[-1:]], origin, reading)
    else:
        name, titles = layout.columns[layout.text or 0], reading.settings.titles.replace("auto", "")
        paragraphs = _paragraphs(body, name, origin, reading, titles) if body is not None else []
    sentences = list(chain.from_iterable(paragraphs))
    if ending and sentences:  # any column but a context may hold the whole story already
        parts = [ending] if sentences[-1] == ending and not reading.first_version else None
        if sentences[-len(parts := parts or reading.split_text(ending)) :] == parts:
            del sentences[-len(parts) :]
    if layout.context is not None:
        given = _paragraphs(row[layout.context], layout.columns[layout.context], origin, reading)
        context = list(chain.from_iterable(given))
        opening, whole = joined(context), joined(sentences)
        if ending and _is_copy(layout):
            sentences = sentences if whole == opening else context
        elif not (sentences and whole.startswith(opening)):
            sentences = context + sentences if sentences or layout.is_context_only else []
    known = len(paragraphs) > 1 or (paragraphs and layout.context is not None)
    return sentences, len(paragraphs[-1]) if known else 0, ending


def _is_copy(layout: Layout) -> bool:
    """Whether the text only says again what the context and the ending say."""
    return layout.text is not None and plain_name(layout.columns[layout.text]) == "sentences"


def _paragraphs(
    cell: Any, name: str, origin: str, reading: Reading, titles: str = ""
) -> Paragraphs:
    """Reads a cell of running text, of chat messages or with a list of sentences."""
    if isinstance(cell, list):
        if _is_chat(cell) and not reading.first_version:
            texts = (_content(turn, origin) for turn in cell)
            return [each for text in texts for each in paragraphs_of(text, origin, reading)]
        return [_listed(cell, origin, reading)]
    text = raw_text(cell, name, origin)
    if "[" in text and _PRINTED_LIST.fullmatch(clean(text, origin)):
        raise StoryrayError(
            f"{origin}: a list was saved as text. Save lists as JSON Lines or Parquet."
        )
    return paragraphs_of(text, origin, reading, titles)


def _listed(cells: Sequence[Any], origin: str, reading: Reading) -> list[str]:
    """Reads a sentence from each cell. Empty cells at the end make a shorter story."""
    texts = list(cells)
    if set(map(type, cells)) != {str} or not are_clean(cells):
        texts = [text_of(cell, f"sentence {n}", origin) for n, cell in enumerate(cells, 1)]
    while texts and not texts[-1]:
        texts.pop()
    if texts and not reading.first_version and is_closing_formula(texts[-1]):
        texts.pop()
    return texts


def _ending(cell: Any, origin: str, reading: Reading) -> str:
    if reading.first_version:
        return text_of(cell, "the ending", origin)
    paragraphs = _paragraphs(cell, "the ending", origin, reading)
    return joined(list(chain.from_iterable(paragraphs)))


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(map(_speaker, cell))


def _speaker(turn: Any) -> str:
    if not isinstance(turn, Mapping):
        return ""
    return str(turn.get("role") or turn.get("from") or "").casefold()


def _content(turn: Mapping[str, Any], origin: str) -> str:
    content = turn.get("content") or turn.get("value") or turn.get("text")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
    return "\n\n".join(raw_text(text, "a message", origin) for text in texts)


def _missing_part(
    layout: Layout, sentences: list[str], ending: str | None, candidates: tuple[str, ...]
) -> str | None:
    if "" in sentences:
        index = sentences.index("")
        numbered = index < len(layout.sentences) and layout.context is None
        return layout.columns[layout.sentences[index]] if numbered else f"sentence {index + 1}"
    if "" in candidates:
        return "a candidate ending"
    if ending == "":
        return "the ending"
    return None if sentences or ending else "the story"


def _candidates(layout: Layout, row: Sequence[Any], origin: str) -> tuple[str, ...]:
    cells = [row[index] for index in layout.candidates]
    match cell_at(row, layout.pair):
        case [str(), str()] as both:
            cells = list(both)
    return tuple([text_of(cell, "a candidate ending", origin) for cell in cells])


def _answer(layout: Layout, row: Sequence[Any], origin: str) -> int | None:
    label = text_of(cell_at(row, layout.answer), "the answer", origin)
    if label and not re.fullmatch(r"[12]([.,]0*)?", label):
        hint = " Labels of 0 and 1 need 1 added." if label == "0" else ""
        raise StoryrayError(f"{origin}: the answer is {label[:40]!r}, not 1 or 2.{hint}")
    return int(label[0]) if label else None
