"""Trains the phases that trials have in common once, each in a run of its own."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

from storyray.runs.lock import InUse
from storyray.runs.run import Run
from storyray.systems.opening import open_for_training
from storyray.systems.out_of_memory import advising_on_memory, how_to_continue
from storyray.systems.runs import RUNS
from storyray.tuning.store import SweepStore
from storyray.tuning.sweep import Sweep

AnyRun = Run[Any, Any]
Train = Callable[[AnyRun, Any, bool, str], None]
"""Takes a run, its training data, whether it is resumed, and the last phase to train."""

_SECONDS_BETWEEN_TRIES = 5


def shared_phases(sweep: Sweep) -> list[str]:
    """Returns the phases after which trials that were identical so far begin to differ."""
    steps = pairwise(sweep.base.PHASES)
    return [phase for phase, after in steps if sweep.swept_by(phase) != sweep.swept_by(after)]


def pretrain(
    sweep: Sweep,
    store: SweepStore,
    phase: str,
    values: Mapping[str, Any],
    source: AnyRun | None,
    train: Train,
) -> AnyRun:
    """Returns the run that holds `phase` for trials with `values`. The first caller trains it."""
    relevant = {key: values[key] for key in sweep.swept_by(phase)}
    digest = hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()[:10]
    name = f"{phase}-{digest}" if relevant else phase
    run = RUNS[sweep.base.system].at(store.folder / "shared" / name)
    settings = sweep.settings(sweep.grid_point(0) | relevant)  # any point that is known to be valid
    while not (resumed := run.exists) or run.unfinished_phases(until=phase):
        try:
            with open_for_training(run, settings, store.stories, source, store.versions) as data:
                if run.unfinished_phases(until=phase):
                    with advising_in_sweep(sweep, store, run):
                        train(run, data, resumed, phase)
        except InUse:
            time.sleep(_SECONDS_BETWEEN_TRIES)
    return run


def advising_in_sweep(sweep: Sweep, store: SweepStore, run: AnyRun) -> AbstractContextManager[None]:
    """Adds advice to a memory error from training one of the sweep's runs."""
    return advising_on_memory(run, lambda: how_to_continue_sweep(sweep, store))


def how_to_continue_sweep(sweep: Sweep, store: SweepStore) -> str:
    """Says how to change the sweep's settings and keep the pre-training that all trials share."""
    runs = (RUNS[sweep.base.system].at(store.folder / "shared" / p) for p in sweep.base.PHASES)
    furthest = max(runs, key=lambda run: len(run.results))
    return how_to_continue(store.folder, furthest)
