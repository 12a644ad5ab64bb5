"""Pre-training that trials have in common is done once, in a run of its own."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

from storyray.config.sweep import Sweep
from storyray.runs.folder import Run
from storyray.runs.lock import InUse
from storyray.runs.memory import advising_on_memory, how_to_continue
from storyray.runs.starting import claim
from storyray.runs.systems import RUNS
from storyray.tuning.ledger import Ledger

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
    ledger: Ledger,
    phase: str,
    values: Mapping[str, Any],
    source: AnyRun | None,
    train: Train,
) -> AnyRun:
    """The run that has `phase` for trials with `values`. Whoever comes first trains it."""
    shaping = {key: values[key] for key in sweep.swept_by(phase)}
    mark = hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:10]
    name = f"{phase}-{mark}" if shaping else phase
    run = RUNS[sweep.base.system].at(ledger.folder / "shared" / name)
    settings = sweep.settings(sweep.grid_point(0) | shaping)  # any point that is known to be valid
    while not (resumed := run.exists) or run.unfinished_phases(until=phase):
        try:
            with claim(run, settings, ledger.stories, source, ledger.versions) as material:
                if run.unfinished_phases(until=phase):
                    with advising_in_sweep(sweep, ledger, run):
                        train(run, material, resumed, phase)
        except InUse:
            time.sleep(_SECONDS_BETWEEN_TRIES)
    return run


def advising_in_sweep(sweep: Sweep, ledger: Ledger, run: AnyRun) -> AbstractContextManager[None]:
    """Adds advice to a memory error from training one of the sweep's runs."""
    return advising_on_memory(run, lambda: how_to_continue_sweep(sweep, ledger))


def how_to_continue_sweep(sweep: Sweep, ledger: Ledger) -> str:
    """Says how to change the sweep's settings and keep the pre-training that all trials share."""
    runs = (RUNS[sweep.base.system].at(ledger.folder / "shared" / p) for p in sweep.base.PHASES)
    furthest = max(runs, key=lambda run: len(run.results))
    return how_to_continue(ledger.folder, furthest)
