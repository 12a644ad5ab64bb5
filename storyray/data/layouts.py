"""Works out which columns of a table play which part in a story."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from storyray.data.rules import Reading
from storyray.data.story import printable
from storyray.errors import StoryrayError

EXPECTED = (
    "Expected columns sentence1, sentence2, ...; or one column named text, story, sentences or "
    "messages; or context and ending; or prompt and completion; or the Story Cloze columns."
)

_FIRST_ROLES = {
    "sentence": r"(?:input)?sentence(\d+)",
    "candidate": r"(?:randomfifthsentencequiz|sentencequiz|ending)(\d+)",
    "answer": "answerrightending()",
    "text": "(?:text|story|sentences)()",
    "context": "context()",
    "ending": "ending()",
}
_ROLES = _FIRST_ROLES | {
    "text": "(?:text|story|sentences|messages|conversations?)()",
    "context": "(?:context|prompt)()",
    "ending": "(?:ending|completion)()",
}
_CHATS = ("messages", "conversation", "conversations")
_LIKE_AN_ENDING = re.compile(
    "sent|ending|continu|complet|target|response|output|next|conclu|final|last|resolution|chosen"
)
_LIKE_A_CONTEXT = re.compile("begin|opening|premise|instruction|prefix|input|prompt|context")
_LIKE_A_GROUP = re.compile(
    "(?:doc|document|story|book|tale|text|group)(?:id|no|number|name|title)?|title|id"
)
_POSITION = re.compile(
    "(?:sent|sentence|line|paragraph|page)(?:id|no|num|number|index|idx)?|position|order"
)


class MissingColumn(StoryrayError):
    """The columns lack a part of a story."""


def plain_name(column: str) -> str:
    return re.sub(r"[\W_]", "", column.casefold())


def role_of(column: str, reading: Reading) -> tuple[str, int] | None:
    """Returns a column's role and number, ignoring its case, spaces and underscores."""
    name = plain_name(column)
    for role, chosen in reading.settings.columns:
        if chosen is not None and (plain_name(chosen) == name if name else chosen == column):
            return role, 1
    for role, pattern in (_FIRST_ROLES if reading.first_version else _ROLES).items():
        if match := re.fullmatch(pattern, name):
            return role, int(match[1] or 1)
    return None


@dataclass(frozen=True)
class Layout:
    """The indices of a table's columns, by role."""

    columns: Sequence[str]
    context: int | None
    text: int | None
    """A whole story, or the part of one between `context` and `ending`."""
    sentences: Sequence[int]
    ending: int | None
    candidates: Sequence[int]
    pair: int | None
    """A column with both candidates as a list, as `data show` prints them."""
    answer: int | None
    topic: int | None
    split: int | None
    group: int | None
    unread: Sequence[int]
    """The columns that play no part."""

    @classmethod
    def of(cls, columns: Sequence[str], reading: Reading, origin: str = "") -> "Layout":
        names, chosen = list(map(plain_name, columns)), reading.settings.columns
        found = _columns_by_role(columns, reading, origin)

        def named(*options: str) -> int | None:
            return next((names.index(name) for name in options if name in names), None)

        def is_called(role: str, *options: str) -> bool:
            return not getattr(chosen, role) and any(names[n] in options for n in found[role])

        pair = None if chosen.ending else named("candidates", "endings")
        if not (reading.first_version or any(found[role] for role in _ROLES)):
            found["text"] = [n for n, name in enumerate(names) if name in ("sentence", "paragraph")]
        if chosen.ending:
            found["candidate"] = found["answer"] = []
        if chosen.text:  # it is all of the story that no other setting names
            found |= {role: [] for role in ("context", "ending") if not getattr(chosen, role)}
            found["sentence"] = []
        if found["sentence"]:  # beside sentence columns, "story" is an id or a copy
            found["text"] = []
            found["context"] = [
                n for n in found["context"] if chosen.context or names[n] == "prompt"
            ]
        if is_called("text", *_CHATS) or (
            is_called("text", "sentences") and pair is not None and not reading.first_version
        ):
            found |= {role: [] for role in ("context", "ending") if not getattr(chosen, role)}
        only_a_prompt = is_called("context", "prompt") and is_called("ending", "ending")
        if found["context"] and found["ending"] and not (chosen.text or only_a_prompt):
            # Any whole text is a copy, but a list of sentences shows where the context's end.
            found["text"] = [n for n in found["text"] if names[n] == "sentences"]
        elif is_called("context", "context") and found["text"] and len(found["context"]) == 1:
            first, second = (as_typed(columns[found[role][0]]) for role in ("context", "text"))
            raise StoryrayError(
                f"{origin}: {first} and {second} could each be the story. Set "
                f"data.columns.ending={second} if it is the ending, or data.columns.text={second} "
                f"if it is the whole story, with data.columns.context={first} if that comes first."
            )
        context, text, ending, group = (
            _single(role, found[role], columns, origin)
            for role in ("context", "text", "ending", "group")
        )
        candidates, answer = found["candidate"], next(iter(found["answer"]), None)
        if len(candidates) != 2 and (candidates or answer is not None):
            raise MissingColumn(f"{origin}: Story Cloze items need two candidate columns.")
        if answer is None and (candidates or pair is not None):
            answer = named("answer", "label")
        split = None if reading.first_version else named("split")
        read = {context, text, *found["sentence"], ending, *candidates}
        unread = [index for index in range(len(columns)) if index not in read]
        return cls(
            columns, context, text, found["sentence"], ending, candidates, pair, answer,
            named("topic"), split, group, unread,
        )  # fmt: skip

    @cached_property
    def has_story(self) -> bool:
        return bool(self.sentences) or (self.context, self.text) != (None, None)

    @cached_property
    def is_context_only(self) -> bool:
        """Whether there is no text between the context and any ending."""
        return self.text is None and not self.sentences

    @cached_property
    def has_ending(self) -> bool:
        return bool(self.candidates) or (self.ending, self.pair) != (None, None)

    @cached_property
    def width(self) -> int:
        """The number of cells that a row needs to reach every required column."""
        single = (self.context, self.text, self.ending, self.answer, self.group)
        return 1 + max(*self.sentences, *self.candidates, *(index or 0 for index in single))

    @cached_property
    def possible_parts(self) -> list[tuple[str, int]]:
        """Unread columns that may be the `ending` or the `context` under another name."""
        if self.text is not None and plain_name(self.columns[self.text]) in _CHATS:
            return []
        endings = [] if self.has_ending else self._like(_LIKE_AN_ENDING.search)
        has_context = self.context is not None or self.sentences
        contexts = [] if has_context else self._like(_LIKE_A_CONTEXT.search)
        return [*(("ending", n) for n in endings), *(("context", n) for n in contexts)]

    @property
    def possible_groups(self) -> list[int]:
        return self._like(_LIKE_A_GROUP.fullmatch)

    @property
    def position(self) -> int | None:
        """The column that numbers the rows of a group."""
        return next(iter(self._like(_POSITION.fullmatch)), None)

    @property
    def needed(self) -> list[int]:
        """The columns that are read, or may be asked about."""
        if not self.has_story or (self.is_context_only and self.ending is None):
            return list(range(len(self.columns)))
        others = {self.pair, self.answer, self.topic, self.split, self.group, self.position}
        others.update((index for _, index in self.possible_parts), self.possible_groups)
        return [n for n in range(len(self.columns)) if n in others or n not in self.unread]

    def _like(self, matches: Callable[[str], object]) -> list[int]:
        return [index for index in self.unread if matches(plain_name(self.columns[index]))]


def as_typed(column: str) -> str:
    """Returns a column's name as it must be typed in a shell."""
    return column if re.fullmatch(r"[\w.-]+", column) else shlex.quote(printable(column)[:60])


def _columns_by_role(columns: Sequence[str], reading: Reading, origin: str) -> dict[str, list[int]]:
    """Returns each role's columns in the order of their numbers. A chosen column stands alone."""
    numbered: dict[str, list[tuple[int, int]]] = {role: [] for role in (*_ROLES, "group")}
    for index, column in enumerate(columns):
        if found := role_of(column, reading):
            numbered[found[0]].append((found[1], index))
    indices = {role: [index for _, index in sorted(each)] for role, each in numbered.items()}
    for role in ("sentence", "candidate", "answer"):
        numbers = sorted(number for number, _ in numbered[role])
        first = 0 if 0 in numbers else 1
        if numbers != list(range(first, first + len(numbers))):
            listed = ", ".join(repr(columns[index]) for index in indices[role])
            raise MissingColumn(f"{origin}: a column is missing or doubled among {listed}.")
    for role, chosen in reading.settings.columns:
        if chosen is not None:
            alike = [n for n in indices[role] if plain_name(columns[n]) == plain_name(chosen)]
            indices[role] = [n for n in alike if columns[n] == chosen] or alike
            if not alike:
                raise MissingColumn(
                    f"{origin}: data.columns.{role}={chosen} is none of the columns "
                    f"{listing(columns)}, or it has two parts to play."
                )
    return indices


def _single(role: str, indices: Sequence[int], columns: Sequence[str], origin: str) -> int | None:
    if len(indices) > 1:
        names = [columns[index] for index in indices]
        cure = " or ".join(f"data.columns.{role}={as_typed(name)}" for name in names)
        raise StoryrayError(
            f"{origin}: {' and '.join(map(repr, names))} could each be the "
            f"{'story' if role == 'text' else role}. "
            + (f"Set {cure} to choose." if len(set(names)) == len(names) else "Rename one.")
        )
    return next(iter(indices), None)


def listing(columns: Sequence[str]) -> str:
    return ", ".join(repr(column[:40]) for column in list(filter(None, columns))[:10])
