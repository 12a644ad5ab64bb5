"""The settings of data preparation, for both systems."""

from typing import Literal

from pydantic import Field

from storyray.config.section import Section


class DataSettings(Section):
    max_stories: int | None = Field(None, ge=3)
    """Use only this many stories from the start of the data."""
    held_out: int = Field(1000, ge=1)
    """Stories in each of the validation and test sets, and never more than 5% of the data."""
    max_context_tokens: int = Field(256, ge=2, le=4096)
    """A longer context keeps its last tokens."""
    max_ending_tokens: int | None = Field(None, ge=2, le=256)
    """The longest ending, with its end token. By default, what 99.9% of human endings fit."""

    @property
    def ending_length(self) -> int:
        """T. A run's settings always have it, since it is fitted when the run is made."""
        assert self.max_ending_tokens is not None
        return self.max_ending_tokens


class TokenizerSettings(Section):
    kind: Literal["subwords", "words"] = "subwords"
    """Cased byte-level BPE, which spells anything, or the paper's lower-cased words."""
    size: int = Field(10240, ge=300, le=32768)
    """The largest vocabulary. A small corpus gives a smaller one."""


class CorpusSettings(Section):
    max_stories: int = Field(2000, ge=3, le=20_000)
    """Use only this many stories from the start of the data. Each choice weighs every event."""
    held_out: int = Field(100, ge=1, le=1000)
    """Stories in each of the validation and test sets, and never more than 5% of the data."""
