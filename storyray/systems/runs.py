"""The class of run that each system makes."""

from typing import Any

from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.narrative.run import NarrativeRun
from storyray.runs.run import Run, system_of
from storyray.storage import StoragePath

RUNS: dict[str, type[Run[Any, Any]]] = {cls.SYSTEM: cls for cls in (EndingRun, NarrativeRun)}


def open_run(path: str | StoragePath) -> Run[Any, Any]:
    if (system := system_of(path)) not in RUNS:
        raise StoryrayError(f"{path} is a run of an unknown system, '{system}'. Upgrade storyray.")
    return RUNS[system].at(path)
