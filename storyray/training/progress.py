"""What a trainer tells whoever is watching."""

from collections.abc import Mapping
from dataclasses import dataclass

_CONTEXT_CHARACTERS = 60


@dataclass(frozen=True)
class Progress:
    """A row of metrics, for whoever is watching."""

    phase: str
    step: int
    steps: int
    metrics: Mapping[str, float]
    sample: str | None = None
    """A line of the model's work, when it has just been validated."""


def format_sample(context: str, written: str) -> str:
    """Returns the end of `context`, an arrow, and the whole of what the model wrote after it."""
    if len(context) > _CONTEXT_CHARACTERS:
        context = f"...{context[-_CONTEXT_CHARACTERS:]}"
    return f"{context} -> {written}"
