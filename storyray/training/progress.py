"""What a trainer tells whoever is watching."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """A row of metrics, for whoever is watching."""

    phase: str
    step: int
    steps: int
    metrics: Mapping[str, float]
    sample: str | None = None
    """A line of the model's work, when it has just been validated."""
