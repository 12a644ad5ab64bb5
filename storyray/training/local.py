"""Training a run of either system in this process alone, as a sweep's trial does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from storyray.models.hardware import Hardware
from storyray.runs.endings import EndingRun
from storyray.runs.folder import Run
from storyray.runs.narrative import NarrativeRun
from storyray.training.crew import LocalCrew
from storyray.training.ddpg.backend import LocalDDPGBackend
from storyray.training.loop import Trainer
from storyray.training.narrative.loop import train_narrative
from storyray.training.progress import Progress
from storyray.training.team import Team


def train_here(
    run: Run[Any, Any],
    material: Any,
    resumed: bool,
    report: Callable[[Progress], None],
    until: str | None = None,
    device: str = "cpu",
) -> None:
    """It makes the same updates as on Ray, with the roles taking turns."""
    settings = run.settings
    if isinstance(run, NarrativeRun):
        backend = partial(LocalDDPGBackend, settings=settings.ddpg, seed=settings.seed)
        train_narrative(run, material, backend, report, resumed, until)
        return
    assert isinstance(run, EndingRun)
    hardware = Hardware.detect(device, settings.precision)
    crew = partial(LocalCrew, hardware=hardware)
    Trainer(run, material, Team(hardware.device), crew, report).train(resumed, until)
