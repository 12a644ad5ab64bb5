"""The trainable: trains one trial in its own process, and reports its scores to Tune."""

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
from storyray.training.best_model import DISQUALIFYING
from storyray.training.progress import Progress
from storyray.tuning.pretraining import AnyRun, advising_in_sweep, pretrain, shared_phases
from storyray.tuning.store import Score, SweepStore
from storyray.tuning.sweep import Sweep

PERCENT, OBJECTIVE = "percent", "objective"
"""ASHA's keys: a trial's progress in its last phase, and its metric with higher as better."""


def run_trial(sweep: Sweep, store: SweepStore, device: str, config: Mapping[str, Any]) -> None:
    """Trains a trial. Errors are reported, not raised, so that Tune retries only dead processes."""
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

    def score(step: int, metrics: Mapping[str, float]) -> Score:
        value, high = (metrics.get(f"validation/{sweep.metric}{end}") for end in ("", "_high"))
        if value is None or not math.isfinite(value):
            raise StoryrayError(f"Training diverged: {sweep.metric} is {value} at step {step}.")
        sound = not any(metrics.get(f"validation/{name}") for name in DISQUALIFYING)
        margin = None if high is None else high - value
        return Score(step, steps, value, margin, validation_stories, sound)

    def on_progress(progress: Progress) -> None:
        if progress.phase != last or f"validation/{sweep.metric}" not in progress.metrics:
            return
        latest = score(progress.step, progress.metrics)
        message = {"score": asdict(latest), "seconds": time.monotonic() - began}
        if 0 < latest.step < steps:  # stopping a trial at its last step would save nothing
            message |= {PERCENT: 100 * latest.step / steps, OBJECTIVE: latest.objective(sweep.sign)}
        tune.report(message)

    def train_shared(run: AnyRun, train_data: Any, resumed: bool, until: str) -> None:
        train_in_process(run, train_data, resumed, lambda progress: None, until, device)

    for phase in shared_phases(sweep):
        source = pretrain(sweep, store, phase, values, source, train_shared)
    run = RUNS[settings.system].at(store.run_of(number))
    resumed = run.exists
    with open_for_training(run, settings, store.stories, source, store.versions) as train_data:
        validation_stories = len(run.held_out("validation"))
        began = time.monotonic()
        with advising_in_sweep(sweep, store, run), catching_memory_errors("trial"):
            train_in_process(run, train_data, resumed, on_progress, device=device)
    done = run.results[last]
    rows = {row["step"]: row for row in run.metrics.rows() if row["phase"] == last}
    start, kept = (asdict(score(step, rows[step])) for step in (0, int(done["kept_step"])))
    tune.report({"start": start, "kept": kept, "seconds": done["seconds"]})
