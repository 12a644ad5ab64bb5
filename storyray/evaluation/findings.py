"""What a comparison of either system says, in the form that the terminal and a model card show."""

from dataclasses import dataclass
from typing import Any, Literal

from storyray.evaluation.tables import Rows

Answer = Literal["yes", "no", "unclear"]


@dataclass(frozen=True)
class Verdict:
    helped: Answer
    sentence: str


def too_few(found: int, needed: int, which: str, setting: str) -> Verdict:
    cure = f"Raise {setting}" + ("" if setting.startswith("--") else ", or train on more stories")
    return Verdict(
        "unclear", f"Too few stories to tell: {found} {which}, and it takes {needed}. {cure}."
    )


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    figures: dict[str, Any]
    tables: list[Rows]
    """The main one first."""
    notes: list[str]
