"""What a run or a sweep must keep doing as it did when it began, whatever storyray resumes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from storyray.data.rules import CURRENT_RULES
from storyray.errors import StoryrayError
from storyray.runs.files import read_json
from storyray.storage import StoragePath

FORMAT = 2


@dataclass(frozen=True)
class Versions:
    """The defaults are those of a new run. The fields are keys of `run.json` and `sweep.json`."""

    data_rules: int = CURRENT_RULES
    """How the data is read and split. A run that reuses another's models inherits this."""
    metric_version: int = 2
    """Which measure chooses among models. Only the runs inside a sweep inherit this."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        return (
            cls(1, 1)
            if record["format"] == 1
            else cls(record["data_rules"], record["metric_version"])
        )


def require_run(path: StoragePath) -> None:
    if not (path / "run.json").is_file():
        raise StoryrayError(f"{path} is not a run: it has no run.json. Give the --out of `train`.")
    found = read_json(path / "run.json").get("format")
    if found not in range(1, FORMAT + 1):
        raise StoryrayError(
            f"{path} has format {found}, and this storyray reads up to format {FORMAT}. "
            "Upgrade storyray."
        )
