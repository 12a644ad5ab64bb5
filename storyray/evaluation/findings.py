"""The outcome of comparing runs of either system, as the terminal and a model card show it."""

from dataclasses import dataclass
from typing import Any, Literal

from storyray.evaluation.tables import Rows


@dataclass(frozen=True)
class Verdict:
    """Whether reinforcement learning helped, and a sentence that gives the evidence."""

    helped: Literal["yes", "no", "unclear"]
    sentence: str


def too_few(count: int, needed: int, which: str, setting: str) -> Verdict:
    """Returns the verdict for a sample that is too small to test."""
    cure = f"Raise {setting}" + ("" if setting.startswith("--") else ", or train on more stories")
    return Verdict(
        "unclear", f"Too few stories to tell: {count} {which}, and it takes {needed}. {cure}."
    )


@dataclass(frozen=True)
class Findings:
    """A verdict with its evidence: the metrics as JSON, tables (main one first) and notes."""

    verdict: Verdict
    metrics: dict[str, Any]
    tables: list[Rows]
    notes: list[str]
