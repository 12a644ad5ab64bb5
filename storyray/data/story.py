"""A story as it was read, and the limits that every story must meet."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from storyray.errors import StoryrayError

MAX_SENTENCE_CHARACTERS = 1000
MAX_SENTENCES = 200
MAX_STORY_CHARACTERS = 2 * MAX_SENTENCES * MAX_SENTENCE_CHARACTERS
"""The limit on a story as saved, with room for white space. It is checked before any work."""
MAX_ROW_CHARACTERS = 10 * MAX_STORY_CHARACTERS
"""The limit on a row or a record, with room for escapes and for columns that are not read."""

_UNDECODED = re.compile("[\x00\ud800-\udfff]")
_COLOURS = re.compile("\x1b\\[[0-9;]*m")
_BLANKS = re.compile("[\\s\x00-\x1f\x7f-\x9f\ufeff\u200b]+")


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

    def __post_init__(self) -> None:
        if not self.sentences:
            raise StoryrayError(f"{self.origin}: the story is empty.")
        if len(self.sentences) > MAX_SENTENCES:
            raise StoryrayError(
                f"{self.origin}: the story has {len(self.sentences)} sentences, and the limit is "
                f"{MAX_SENTENCES}. Are several stories run together?"
            )
        longest = max(map(len, self.sentences + self.candidates))
        if longest > MAX_SENTENCE_CHARACTERS:
            raise StoryrayError(
                f"{self.origin}: a sentence has {longest} characters, and the limit is "
                f"{MAX_SENTENCE_CHARACTERS}."
            )


def clean(text: str, origin: str) -> str:
    """Checks `text`, and normalises it to NFC with single spaces and no terminal escapes."""
    require_short_story(len(text), origin)
    require_decoded(text, origin)
    return printable(unicodedata.normalize("NFC", _COLOURS.sub("", text)))


def printable(text: str) -> str:
    """Replaces each run of white space and control characters with one space."""
    return _BLANKS.sub(" ", text).strip()


def bounded_lines(file: TextIO) -> Iterator[str]:
    """Yields lines. One that is too long comes in pieces, and the caller must refuse the first."""
    return iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")


def require_short_row(characters: int, origin: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise StoryrayError(
            f"{origin}: the row runs on beyond the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Save each story as a row or record of its own, without any large columns."
        )


def require_short_story(characters: int, origin: str) -> None:
    if characters > MAX_STORY_CHARACTERS:
        raise StoryrayError(
            f"{origin}: the story runs on beyond the limit of {MAX_SENTENCES} sentences of "
            f"{MAX_SENTENCE_CHARACTERS} characters. Are several stories run together?"
        )


def require_decoded(text: str, origin: str) -> None:
    """Refuses the bad bytes that `surrogateescape` let through, now that their row is known."""
    if _UNDECODED.search(text):
        raise StoryrayError(f"{origin}: this is not UTF-8 text. Save the file as UTF-8.")
