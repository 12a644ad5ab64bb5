"""Works out which columns of a table hold the story, and reads a row by them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from storyray.data.incomplete import Incomplete
from storyray.data.sentences import SentenceSplitter, is_terminated
from storyray.data.story import Story, clean
from storyray.errors import StoryrayError

EXPECTED = (
    "Expected columns sentence1, sentence2, ...; or one column named text, story or sentences; "
    "or context and ending; or the Story Cloze columns."
)

_PRINTED_LIST = re.compile(r"""\[["'].*["']\]""")
_ROLES = {
    "sentence": re.compile(r"(?:input)?sentence(\d+)"),
    "candidate": re.compile(r"(?:randomfifthsentencequiz|sentencequiz|ending)(\d+)"),
    "answer": re.compile(r"answerrightending()"),
    "whole": re.compile(r"(?:text|story|sentences|context)()"),
    "ending": re.compile(r"ending()"),
}
_LIKE_AN_ENDING = re.compile("sent|ending|continu|complet|target|response|output|next")


class MissingColumn(StoryrayError):
    """The columns lack a part of a story."""


def role_of(column: str) -> tuple[str, int] | None:
    """Returns a column's role and number, ignoring its case, spaces and underscores."""
    for role, pattern in _ROLES.items():
        if match := pattern.fullmatch(plain_name(column)):
            return role, int(match[1] or 1)
    return None


def plain_name(column: str) -> str:
    return re.sub(r"[\W_]", "", column.casefold())


@dataclass(frozen=True)
class Layout:
    """The indices of a table's columns, by role."""

    columns: Sequence[str]
    sentences: Sequence[int]
    whole: int | None
    ending: int | None
    candidates: Sequence[int]
    answer: int | None
    topic: int | None
    pair: int | None
    """A column with both candidates as a list, as `data show` prints them."""
    possible_endings: Sequence[int]
    """Unknown columns that may be the ending under another name."""

    @classmethod
    def of(cls, columns: Sequence[str], origin: str) -> "Layout":
        by_role: dict[str, list[tuple[int, int]]] = {role: [] for role in _ROLES}
        for index, column in enumerate(columns):
            if role := role_of(column):
                by_role[role[0]].append((role[1], index))
        if by_role["sentence"]:
            by_role["whole"] = []  # beside sentence columns, "story" is an id or a copy
        if len(by_role["whole"]) > 1:
            listed = " and ".join(repr(columns[index]) for _, index in by_role["whole"])
            raise StoryrayError(f"{origin}: {listed} could each be the story. Rename all but one.")
        indices = {}
        for name, numbered in by_role.items():
            numbers = sorted(number for number, _ in numbered)
            indices[name] = [index for _, index in sorted(numbered)]
            first = 0 if 0 in numbers else 1
            if numbers != list(range(first, first + len(numbers))):
                listed = ", ".join(repr(columns[index]) for index in indices[name])
                raise MissingColumn(f"{origin}: a column is missing or doubled among {listed}.")
        if not indices["sentence"] and not indices["whole"]:
            listed = ", ".join(repr(column[:40]) for column in columns[:10])
            raise MissingColumn(f"{origin}: no story among the columns {listed}. {EXPECTED}")
        if len(indices["candidate"]) != 2 and (indices["candidate"] or indices["answer"]):
            raise MissingColumn(f"{origin}: Story Cloze items need two candidate columns.")
        whole, ending, answer = (
            next(iter(indices[n]), None) for n in ("whole", "ending", "answer")
        )
        names = list(map(plain_name, columns))

        def named(*options: str) -> int | None:
            return next((names.index(name) for name in options if name in names), None)

        pair = named("candidates", "endings")
        has_ending = indices["candidate"] or ending is not None
        if answer is None and (indices["candidate"] or pair is not None):
            answer = named("answer", "label")
        unknown = () if has_ending else (n for n, name in enumerate(columns) if not role_of(name))
        possible = [index for index in unknown if _LIKE_AN_ENDING.search(names[index])]
        sentences, candidates, topic = indices["sentence"], indices["candidate"], named("topic")
        return cls(columns, sentences, whole, ending, candidates, answer, topic, pair, possible)

    @property
    def width(self) -> int:
        """The number of cells that a row needs to reach every required column."""
        single = (index or 0 for index in (self.whole, self.ending, self.answer))
        return 1 + max(*self.sentences, *self.candidates, *single)

    @property
    def indices(self) -> list[int]:
        """The indices of all the columns that are read."""
        single = (self.whole, self.ending, self.answer, self.topic, self.pair)
        every = {*self.sentences, *self.candidates, *self.possible_endings, *single}
        return sorted(index for index in every if index is not None)

    def story(
        self, row: Sequence[Any], origin: str, split_text: SentenceSplitter
    ) -> Story | Incomplete:
        sentences = self._sentences(row, origin, split_text)
        self._require_no_other_ending(row, origin)
        candidates = self._candidates(row, origin)
        ending = None if self.ending is None else _text(row[self.ending], "the ending", origin)
        if missing := self._missing_part(sentences, ending, candidates):
            # Choices among unanswered items are matched to the rows by their order.
            if candidates and self.answer is None:
                raise StoryrayError(f"{origin}: {missing} is empty.")
            return Incomplete(f"{origin}: {missing} is empty")
        if ending:
            self._add_ending(sentences, ending, split_text(ending))
        answer = self._answer(row, origin) if candidates else None
        return Story(tuple(sentences), origin, candidates, answer, self._topic(row, origin))

    def _sentences(
        self, row: Sequence[Any], origin: str, split_text: SentenceSplitter
    ) -> list[str]:
        """Returns the row's sentences. Empty cells at the end make a shorter story."""
        if self.whole is None:
            cells = [row[index] for index in self.sentences]
        elif not isinstance(cells := row[self.whole], list):
            text = _text(cells, self.columns[self.whole], origin)
            if _PRINTED_LIST.fullmatch(text):
                raise StoryrayError(
                    f"{origin}: a list was saved as text. Save lists as JSON Lines or Parquet."
                )
            return split_text(text)
        texts = [_text(cell, self._name(number), origin) for number, cell in enumerate(cells)]
        while texts and not texts[-1]:
            texts.pop()
        return texts

    def _name(self, sentence: int) -> str:
        if self.whole is None:
            return self.columns[self.sentences[sentence]]
        return f"sentence {sentence + 1}"

    def _missing_part(
        self, sentences: list[str], ending: str | None, candidates: tuple[str, ...]
    ) -> str | None:
        if "" in sentences:
            return self._name(sentences.index(""))
        if "" in candidates:
            return "a candidate ending"
        if ending == "":
            return "the ending"
        return None if sentences or ending else "the story"

    def _add_ending(self, sentences: list[str], ending: str, parts: list[str]) -> None:
        # Any other column but a context may hold the whole story already.
        is_context = self.whole is not None and plain_name(self.columns[self.whole]) == "context"
        if sentences[-len(parts) :] == parts and not is_context:
            del sentences[-len(parts) :]
        sentences.append(ending)

    def _require_no_other_ending(self, row: Sequence[Any], origin: str) -> None:
        for index in self.possible_endings:
            cell = _cell(row, index)
            if isinstance(cell, str) and " " in cell and is_terminated(cell.strip()):
                raise StoryrayError(
                    f"{origin}: the column {self.columns[index]!r} holds a sentence, and would not "
                    "be read. Name it 'ending' if it ends the story, and 'notes' if it does not."
                )

    def _candidates(self, row: Sequence[Any], origin: str) -> tuple[str, ...]:
        cells = [row[index] for index in self.candidates]
        match _cell(row, self.pair):
            case [str(), str()] as both:
                cells = list(both)
        return tuple(_text(cell, "a candidate ending", origin) for cell in cells)

    def _topic(self, row: Sequence[Any], origin: str) -> str:
        """Returns the topic. A `topic` column that holds lists or records is ignored."""
        cell = _cell(row, self.topic)
        return _text(cell, "the topic", origin) if isinstance(cell, str | int) else ""

    def _answer(self, row: Sequence[Any], origin: str) -> int | None:
        label = _text(_cell(row, self.answer), "the answer", origin)
        if label and not re.fullmatch(r"[12]([.,]0*)?", label):
            hint = " Labels of 0 and 1 need 1 added." if label == "0" else ""
            raise StoryrayError(f"{origin}: the answer is {label[:40]!r}, not 1 or 2.{hint}")
        return int(label[0]) if label else None


def _cell(row: Sequence[Any], index: int | None) -> Any:
    return row[index] if index is not None and index < len(row) else None


def _text(cell: Any, name: str, origin: str) -> str:
    if not isinstance(cell, str | int | float | None):
        raise StoryrayError(f"{origin}: {name} holds a {type(cell).__name__}, not text.")
    missing = cell is None or cell != cell  # data frames save an empty cell as NaN
    return "" if missing else clean(str(cell), origin)
