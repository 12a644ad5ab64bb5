"""Pre-training that trials have in common is done once, in a run of its own."""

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
"""Given a run, its material, whether it was there before, and the last phase to train."""

_SECONDS_BETWEEN_TRIES = 5


def shared_phases(sweep: Sweep) -> list[str]:
    """Those after which trials that were alike so far part ways."""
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
    """The run that has `phase` for trials with `values`. Whoever comes first trains it."""
    shaping = {key: values[key] for key in sweep.swept_by(phase)}
    mark = hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:10]
    name = f"{phase}-{mark}" if shaping else phase
    run = RUNS[sweep.base.system].at(store.folder / "shared" / name)
    settings = sweep.settings(sweep.grid_point(0) | shaping)  # any point that is known to be valid
    while not (resumed := run.exists) or run.unfinished_phases(until=phase):
        try:
            with open_for_training(
                run, settings, store.stories, source, store.versions
            ) as train_data:
                if run.unfinished_phases(until=phase):
                    with advising_in_sweep(sweep, store, run):
                        train(run, train_data, resumed, phase)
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
