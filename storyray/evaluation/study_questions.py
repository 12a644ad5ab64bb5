"""What a row of a study asks, and which answers it takes, from a person or from a model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from storyray.data.layouts import plain_name
from storyray.data.story import clean
from storyray.errors import StoryrayError

_MAX_WORD_CHARACTERS = 40

Texts = dict[str, str]
"""The texts that a row shows, by column."""


@dataclass(frozen=True)
class Column:
    """A column that a rater fills in."""

    parse: Callable[[str, str], str]
    """Takes a cell and its origin, and returns the normalised answer. It refuses an unclear one."""
    wanted: str
    """The answers that it takes, in words."""
    schema: dict[str, Any]
    """The same, as a JSON Schema."""


@dataclass(frozen=True)
class Question:
    """A kind of row."""

    task: str
    """The instructions, as a language model gets them."""
    shown: tuple[str, ...]
    """The columns that the rater reads."""
    columns: Mapping[str, Column]


@dataclass(frozen=True)
class Answer:
    """A filled cell."""

    item: str
    column: str
    value: str
    model: str | None = None
    """The language model that gave the answer. It is None for a person."""


def whole_number_column(name: str, least: int, most: int) -> Column:
    wanted = f"a whole number from {least} to {most}"

    def parse(text: str, origin: str) -> str:
        match = re.fullmatch(r"\+?(\d{1,6})([.,]0*)?", text)
        if not match or not least <= int(match[1]) <= most:
            raise StoryrayError(f"{origin}: the {name} is {text[:40]!r}, not {wanted}.")
        return str(int(match[1]))

    return Column(parse, wanted, {"type": "integer", "minimum": least, "maximum": most})


def choice_column(choices: Sequence[str]) -> Column:
    wanted = f"{', '.join(choices[:-1])} or {choices[-1]}"
    by_name = {plain_name(choice): choice.lower() for choice in choices}

    def parse(text: str, origin: str) -> str:
        if (choice := by_name.get(plain_name(text).removeprefix("ending"))) is None:
            raise StoryrayError(f"{origin}: the choice is {text[:40]!r}, not {wanted}.")
        return choice

    return Column(parse, wanted, {"type": "string", "enum": list(choices)})


def word_column() -> Column:
    def parse(text: str, origin: str) -> str:
        if "\ufffd" in text:
            raise StoryrayError(
                f"{origin}: the word is not UTF-8 text. Save as CSV UTF-8 or as .xlsx."
            )
        return clean(text, origin).casefold().strip(".,;:!\"'")[:_MAX_WORD_CHARACTERS]

    return Column(parse, "one word", {"type": "string", "maxLength": _MAX_WORD_CHARACTERS})
