"""The kind of run that each system makes."""

from typing import Any

from storyray.runs.endings import EndingRun
from storyray.runs.folder import Run, system_of
from storyray.runs.narrative import NarrativeRun
from storyray.storage import Place

RUNS: dict[str, type[Run[Any, Any]]] = {kind.SYSTEM: kind for kind in (EndingRun, NarrativeRun)}


def open_run(path: str | Place) -> Run[Any, Any]:
    return RUNS[system_of(path)].at(path)
