"""The versions of the rules that a run or a sweep began with, and keeps when it is resumed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from storyray.config.formats import FORMAT
from storyray.data.rules import CURRENT_RULES
from storyray.errors import StoryrayError
from storyray.runs.files import read_json
from storyray.storage import StoragePath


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


def require_run(path: StoragePath) -> None:
    if not (path / "run.json").is_file():
        raise StoryrayError(f"{path} is not a run: it has no run.json. Give the --out of `train`.")
    run_format = read_json(path / "run.json").get("format")
    if run_format not in range(1, FORMAT + 1):
        raise StoryrayError(
            f"{path} has format {run_format}, and this storyray reads up to format {FORMAT}. "
            "Upgrade storyray."
        )
