"""The settings of data preparation, for both systems."""

from typing import Literal

from pydantic import Field

from storyray.config.section import Section


class DataSettings(Section):
    """The endings system's data settings."""

    max_stories: int | None = Field(None, ge=3)
    """Use only this many stories from the start of the data."""
    held_out: int = Field(1000, ge=1)
    """Contexts in each of the validation and test sets, up to 5% of the different contexts."""
    max_context_tokens: int = Field(256, ge=2, le=4096)
    """The longest context. A longer one keeps its last tokens."""
    max_ending_tokens: int | None = Field(None, ge=2, le=256)
    """The longest ending, with its end token. The default fits 99.9% of the human endings."""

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


class CorpusSettings(Section):
    """The narrative system's data settings."""

    max_stories: int = Field(2000, ge=3, le=20_000)
    """Use only this many stories from the start of the data. More slow down every action."""
    held_out: int = Field(100, ge=1, le=1000)
    """Contexts in each of the validation and test sets, up to 5% of the different contexts."""
