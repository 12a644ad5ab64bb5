"""What a comparison of either system says, in the form that the terminal and a model card show."""

from dataclasses import dataclass
from typing import Any

from storyray.evaluation import table
from storyray.evaluation.comparison import Comparison
from storyray.evaluation.narrative.comparison import NarrativeComparison
from storyray.evaluation.verdict import Verdict, decide


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    figures: dict[str, Any]
    tables: list[table.Rows]
    """The main one first."""
    notes: list[str]

    @classmethod
    def of(cls, found: Comparison | NarrativeComparison) -> "Findings":
        if isinstance(found, NarrativeComparison):
            return cls(found.verdict, found.as_json(), found.tables(), found.notes())
        tables = [table.figures(found), table.curves(found), table.choices(found)]
        tables.append(table.PUBLISHED if found.conditions.cloze else [])
        return cls(decide(found), found.as_json(), list(filter(None, tables)), table.notes(found))
