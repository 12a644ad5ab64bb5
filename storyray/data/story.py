"""A story as it was read, and the limits that every story must meet."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TextIO

from storyray.errors import StoryrayError

MAX_SENTENCE_CHARACTERS = 1000
MAX_ENDING_CHARACTERS = 20_000
MAX_SENTENCES = 5000
MAX_STORY_CHARACTERS = 400_000
"""The limit on a story as saved. It is checked before any work."""
MAX_ROW_CHARACTERS = 10 * MAX_STORY_CHARACTERS
"""The limit on a row or a record, with room for escapes and for columns that are not read."""

_UNDECODED = re.compile("[\x00\ud800-\udfff]")
_COLOURS = re.compile("\x1b\\[[0-9;]*m")
_BLANKS = re.compile("[\\s\x00-\x1f\x7f-\x9f\ufeff\u200b]+")


class Undecodable(StoryrayError):
    """A file's bytes are not text in the encoding with which it was opened."""

    def __init__(self, origin: str, text: str) -> None:
        super().__init__(f"{origin}: this is not UTF-8 text. Save the file as UTF-8.")
        self.origin, self.likely_encoding = origin, "utf-16" if "\x00" in text else "cp1252"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StoryrayError, (str(self),)


@dataclass(frozen=True)
class Story:
    """A story's sentences. A Story Cloze item has a context there, and two candidate endings."""

    sentences: tuple[str, ...]
    origin: str
    """The file and row, for messages."""
    candidates: tuple[str, ...] = ()
    answer: int | None = None
    """The right candidate, counted from 1 as in the published files."""
    topic: str = ""
    """The value of a `topic` column, or else the name of the story's file."""
    has_ending: bool = False
    """Whether the data gave an ending. Then it is the last of `sentences`, however long it is."""
    last_paragraph: int = 0
    """The number of sentences in the closing paragraph, or 0 if paragraphs are not known."""
    split: str = ""
    """`training`, `validation` or `test`, if the data says which."""
    columns: Mapping[str, Any] | None = field(default=None, compare=False)
    """The other columns of its row, if those were asked for."""

    @property
    def context(self) -> tuple[str, ...]:
        """The sentences to which a model should write an ending."""
        return self.sentences[:-1] if self.has_ending else self.sentences

    def on_topic(self, topic: str) -> "Story":
        """Returns the story with `topic`, unless it has its own."""
        return self if self.topic else replace(self, topic=topic)

    @property
    def excess(self) -> str | None:
        """Says which limit the story is beyond, if any."""
        if len(self.sentences) > MAX_SENTENCES:
            return (
                f"the story has {len(self.sentences)} sentences, and the limit is {MAX_SENTENCES}"
            )
        longest = max(map(len, self.context + self.candidates), default=0)
        if longest > MAX_SENTENCE_CHARACTERS:
            return (
                f"a sentence has {longest} characters, and the limit is {MAX_SENTENCE_CHARACTERS}"
            )
        if self.has_ending and (size := len(self.sentences[-1])) > MAX_ENDING_CHARACTERS:
            return f"the ending has {size} characters, and the limit is {MAX_ENDING_CHARACTERS}"
        return None


def clean(text: str, origin: str) -> str:
    """Checks `text`, and normalises it to NFC with single spaces and no terminal escapes."""
    require_short_story(len(text), origin)
    if text.isascii() and text.isprintable():  # as most text is, which then needs no pattern
        return " ".join(text.split()) if "  " in text else text.strip()
    require_decoded(text, origin)
    return printable(unicodedata.normalize("NFC", _COLOURS.sub("", text)))


def are_clean(texts: Sequence[str]) -> bool:
    """Whether the texts are filled and plainly need no cleaning, as most sentences are."""
    whole = f" {' '.join(texts)} "
    return whole.isascii() and whole.isprintable() and "  " not in whole


def printable(text: str) -> str:
    """Replaces each run of white space and control characters with one space."""
    return _BLANKS.sub(" ", text).strip()


def bounded_lines(file: TextIO) -> Iterator[str]:
    """Yields lines. One that is too long comes in pieces, and the caller must refuse the first."""
    return iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), "")


def require_short_row(characters: int, origin: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise StoryrayError(
            f"{origin}: the row runs on beyond the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Save each story as a row or record of its own, without any large columns."
        )


def require_short_story(characters: int, origin: str) -> None:
    if characters > MAX_STORY_CHARACTERS:
        raise StoryrayError(
            f"{origin}: the story runs on beyond the limit of {MAX_STORY_CHARACTERS:,} characters. "
            "Are several stories run together?"
        )


def require_decoded(text: str, origin: str) -> None:
    """Refuses the bad bytes that `surrogateescape` let through, now that their row is known."""
    if _UNDECODED.search(text):
        raise Undecodable(origin, text)
