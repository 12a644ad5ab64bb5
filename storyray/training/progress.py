"""What a trainer sends to the progress display."""

from collections.abc import Mapping
from dataclasses import dataclass

_CONTEXT_CHARACTERS = 60


@dataclass(frozen=True)
class Progress:
    """One logged row of metrics."""

    phase: str
    step: int
    steps: int
    metrics: Mapping[str, float]
    sample: str | None = None
    """A line of the model's output, at a step that was validated."""


def format_sample(context: str, written: str) -> str:
    """Returns the end of `context`, an arrow, and the whole of what the model wrote after it."""
    if len(context) > _CONTEXT_CHARACTERS:
        context = f"...{context[-_CONTEXT_CHARACTERS:]}"
    return f"{context} -> {written}"
