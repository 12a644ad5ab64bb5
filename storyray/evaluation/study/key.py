"""Which model wrote what. Raters never see it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from storyray.errors import StoryrayError
from storyray.evaluation.study.answers import Columns, one_of, whole_number, word
from storyray.runs.files import read_text, write_atomically
from storyray.runs.networks import Stage

LEVELS = ("Bad (0)", "Relevant (1)", "Good (2)", "Perfect (3)")
TIES = ("both good", "both bad")


@dataclass(frozen=True)
class Item:
    """A row of one rater's sheet."""

    rater: int
    story: int
    stages: tuple[Stage, ...]
    """On a scale: who wrote the ending, which may be both. In a pair: who wrote A, and who B."""


@dataclass(frozen=True)
class Key:
    """Items by their names, which no two sheets share, so that files can be renamed or merged."""

    raters: int
    scale: dict[str, Item]
    pairs: dict[str, Item]
    format: int = 1

    @property
    def questions(self) -> dict[str, Columns]:
        scale: Columns = {"score": partial(whole_number, "score", 0, len(LEVELS) - 1)}
        pairs: Columns = {"choice": partial(one_of, ("A", "B", *TIES))}
        return dict.fromkeys(self.scale, scale) | dict.fromkeys(self.pairs, pairs)


@dataclass(frozen=True)
class Narration:
    """A row of one rater's sheet, in a study of narratives."""

    rater: int
    source: str
    story: int


@dataclass(frozen=True)
class NarrativeKey:
    narrations: dict[str, Narration]
    format: int = 1

    @property
    def questions(self) -> dict[str, Columns]:
        columns: Columns = {
            "edits": partial(whole_number, "number of edits", 0, 999),
            "interest": partial(whole_number, "interest", 1, 5),
            "topic": word,
        }
        return dict.fromkeys(self.narrations, columns)


def save_key(folder: Path, key: Key | NarrativeKey) -> None:
    write_atomically(folder / "key.json", TypeAdapter(type(key)).dump_json(key, indent=1))


def load_key(folder: Path) -> Key | NarrativeKey:
    file = folder / "key.json"
    if not file.is_file():
        raise StoryrayError(f"{folder} has no key.json. Give the --out of `study create`.")
    try:
        return _KEYS.validate_json(read_text(file))
    except ValidationError:
        raise StoryrayError(f"{file} is damaged: it is not a study's key.") from None


_KEYS: TypeAdapter[Key | NarrativeKey] = TypeAdapter(Key | NarrativeKey)
