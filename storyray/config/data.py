"""The settings of data preparation, for both systems."""

from typing import Literal

from pydantic import Field, field_validator

from storyray.config.section import Section
from storyray.storage import public_name

EndingSize = Literal["sentence", "paragraph"] | int


class ColumnSettings(Section):
    context: str | None = None
    """The column that holds the context, or a prompt."""
    ending: str | None = None
    """The column that holds the ending."""
    text: str | None = None
    """The column that holds the whole story."""
    group: str | None = None
    """Rows with the same value in this column are joined into one story."""


class ReadingSettings(Section):
    """How files become stories. Null means that the file must make it clear."""

    columns: ColumnSettings = ColumnSettings()
    story_per: Literal["file", "paragraph", "line"] | None = None
    """How much of a text file is one story."""
    separator: str | None = Field(None, min_length=1)
    """A regular expression for the lines between the stories of a text file."""
    titles: Literal["auto", "drop", "keep"] = "auto"
    """`auto` drops a first line that looks like a title, in text files. `drop` always drops it."""
    encoding: str = "utf-8"
    """The encoding of text files, by its name in Python."""
    validation: str | None = Field(None, min_length=1)
    """Your own validation stories, named as DATA is."""
    test: str | None = Field(None, min_length=1)
    """Your own test stories, named as DATA is."""

    @field_validator("encoding")
    @classmethod
    def _require_codec(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError("There is no such encoding. Try cp1252, utf-16 or utf-8") from None
        return name

    @field_validator("validation", "test")
    @classmethod
    def _require_no_secret(cls, data: str | None) -> str | None:
        if data is not None and public_name(data) != data:
            raise ValueError("Settings are stored, so this URI cannot hold credentials or options")
        return data


class DataSettings(ReadingSettings):
    """The endings system's data settings."""

    ending: EndingSize = "sentence"
    """How much of a whole story is its ending: a sentence, a paragraph or a number of sentences."""
    max_stories: int | None = Field(None, ge=3)
    """Use only this many stories from the start of the data."""
    held_out: int = Field(1000, ge=1)
    """Contexts in each of the validation and test sets, up to a tenth or a fifth of all."""
    max_context_tokens: int = Field(256, ge=2, le=4096)
    """The longest context. A longer one keeps its last tokens."""
    max_ending_tokens: int | None = Field(None, ge=2, le=1024)
    """The longest ending, with its end token. The default fits 99.9% of the human endings."""

    @field_validator("ending", mode="before")
    @classmethod
    def _require_size(cls, size: object) -> object:
        if size not in ("sentence", "paragraph") and not (isinstance(size, int) and size > 0):
            raise ValueError("Input should be sentence, paragraph or a number of sentences")
        return size

    @property
    def ending_length(self) -> int:
        """The paper's T. It is fitted when a run is made, so a run's settings always have it."""
        assert self.max_ending_tokens is not None
        return self.max_ending_tokens


class TokenizerSettings(Section):
    kind: Literal["subwords", "words"] = "subwords"
    """`subwords` is cased byte-level BPE. `words` is the paper's lower-cased vocabulary."""
    size: int = Field(10240, ge=300, le=32768)
    """The largest vocabulary. A small corpus gives a smaller one."""


class CorpusSettings(ReadingSettings):
    """The narrative system's data settings."""

    max_stories: int = Field(2000, ge=3, le=20_000)
    """Use only this many stories from the start of the data. More slow down every action."""
    held_out: int = Field(100, ge=1, le=1000)
    """Contexts in each of the validation and test sets, up to a tenth or a fifth of all."""
