"""Trains a run of either system in this process alone, as a sweep's trial does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from storyray.endings.run import EndingRun
from storyray.endings.training.rollout_workers import LocalRolloutWorkers
from storyray.endings.training.trainer import train_endings
from storyray.models.hardware import Hardware
from storyray.narrative.ddpg.backend import LocalDDPGBackend
from storyray.narrative.run import NarrativeRun
from storyray.narrative.training.trainer import train_narrative
from storyray.runs.run import Run
from storyray.training.data_parallel import DistContext
from storyray.training.progress import Progress


def train_in_process(
    run: Run[Any, Any],
    train_data: Any,
    resumed: bool,
    report: Callable[[Progress], None],
    until: str | None = None,
    device: str = "cpu",
) -> None:
    """Makes the same updates as training on Ray, with the roles taking turns."""
    settings = run.settings
    if isinstance(run, NarrativeRun):
        backend = partial(LocalDDPGBackend, settings=settings.ddpg, seed=settings.seed)
        train_narrative(run, train_data, backend, report, resumed, until)
        return
    assert isinstance(run, EndingRun)
    hardware = Hardware.detect(device, settings.precision)
    workers = partial(LocalRolloutWorkers, hardware=hardware)
    train_endings(run, train_data, DistContext(hardware.device), workers, report, resumed, until)
