"""The versions of the rules that a run or a sweep began with, and keeps when it is resumed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from storyray.data.rules import CURRENT_RULES


@dataclass(frozen=True)
class Versions:
    """The fields are keys of `run.json` and `sweep.json`. The defaults are a new run's."""

    data_rules: int = CURRENT_RULES
    """How the data is read and split. A run that reuses another's models inherits this."""
    metric_version: int = 2
    """Which measure chooses among models. Only the runs inside a sweep inherit this."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        if record["format"] == 1:
            return cls(1, 1)
        return cls(record["data_rules"], record["metric_version"])
