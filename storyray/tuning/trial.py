"""One trial, as its process runs it."""

import math
import time
import traceback
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from ray import tune

from storyray.errors import StoryrayError, catching_memory_errors
from storyray.systems.local_training import train_in_process
from storyray.systems.opening import open_for_training
from storyray.systems.runs import RUNS
from storyray.training.progress import Progress
from storyray.tuning.pretraining import AnyRun, advising_in_sweep, pretrain, shared_phases
from storyray.tuning.store import Score, SweepStore
from storyray.tuning.sweep import Sweep

PERCENT, OBJECTIVE = "percent", "merit"
"""What ASHA goes by: how far into its last phase a trial is, and the metric with higher better."""


def run_trial(sweep: Sweep, store: SweepStore, device: str, config: Mapping[str, Any]) -> None:
    """An error is reported and not raised. So Tune repeats only a trial whose process died."""
    torch.set_num_threads(sweep.config.trial.cpus)  # Ray's CPUs are only bookkeeping
    try:
        with catching_memory_errors("trial"):
            _train(sweep, store, device, config["number"], dict(config["values"]))
    except StoryrayError as error:
        tune.report({"failure": str(error)})
    except Exception:
        tune.report({"failure": traceback.format_exc()})


def _train(
    sweep: Sweep, store: SweepStore, device: str, number: int, values: dict[str, Any]
) -> None:
    settings, source = sweep.settings(values), None
    *_, last = settings.PHASES
    steps = getattr(settings, last).steps

    def score(step: int, figures: Mapping[str, float]) -> Score:
        value, high = (figures.get(f"validation/{sweep.metric}{end}") for end in ("", "_high"))
        if value is None or not math.isfinite(value):
            raise StoryrayError(f"Training diverged: {sweep.metric} is {value} at step {step}.")
        return Score(
            step,
            steps,
            value,
            None if high is None else high - value,
            len(run.held_out("validation")),
        )

    def report(step: int, figures: Mapping[str, float]) -> None:
        found = score(step, figures)
        message = {"score": asdict(found), "seconds": time.monotonic() - began}
        # At its last step a trial has nothing left to save by being stopped.
        judged = {PERCENT: 100 * step / steps, OBJECTIVE: sweep.sign * found.value}
        tune.report(message | judged if 0 < step < steps else message)

    def on_progress(progress: Progress) -> None:
        if progress.phase == last and f"validation/{sweep.metric}" in progress.metrics:
            report(progress.step, progress.metrics)

    def train_shared(run: AnyRun, train_data: Any, resumed: bool, until: str) -> None:
        train_in_process(run, train_data, resumed, lambda progress: None, until, device)

    for phase in shared_phases(sweep):
        source = pretrain(sweep, store, phase, values, source, train_shared)
    run = RUNS[settings.system].at(store.run_of(number))
    resumed = run.exists
    with open_for_training(run, settings, store.stories, source, store.versions) as train_data:
        began = time.monotonic()
        with advising_in_sweep(sweep, store, run), catching_memory_errors("trial"):
            train_in_process(run, train_data, resumed, on_progress, device=device)
    done = run.results[last]
    rows = {row["step"]: row for row in run.metrics.rows() if row["phase"] == last}
    start, kept = (asdict(score(step, rows[step])) for step in (0, int(done["kept_step"])))
    tune.report({"start": start, "kept": kept, "seconds": done["seconds"]})
