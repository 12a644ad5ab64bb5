"""`storyray train`."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from storyray.config.loading import load_settings
from storyray.distributed.dispatch import fit_for, trainer_for
from storyray.training.progress import Progress

if TYPE_CHECKING:
    from storyray.runs.folder import Run

log = logging.getLogger(__name__)


def train(
    recipe: str | Path,
    data: str | Path,
    out: str | Path,
    overrides: Iterable[str] = (),
    *,
    reuse: str | Path | None = None,
    address: str | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> "Run[Any, Any]":
    """Trains `recipe` on `data` into the folder `out`, or resumes the run that is there.

    `overrides` are `key=value` strings. `reuse` is a run whose finished pre-training is taken
    over. `address` is a Ray cluster to join.
    """
    settings = load_settings(recipe, overrides)
    # Imported only now, so that a misspelt setting is refused before torch and Ray have loaded.
    from storyray.api.checks import check_run
    from storyray.runs.memory import advising_on_memory, how_to_continue
    from storyray.runs.starting import claim
    from storyray.runs.systems import RUNS

    run = RUNS[settings.system].at(out)
    source = None if reuse is None else run.at(reuse)
    earlier = run.record if run.exists else None
    # A finished run needs neither the machine nor the models that trained it.
    if earlier is None or run.unfinished_phases(settings):
        check_run(settings, run.path, address)
    with fit_for(run.path, address), claim(run, settings, data, source) as material:
        if not run.unfinished_phases():
            *_, last = settings.PHASES
            steps = run.results[last]["steps"]
            log.info(f"Nothing to resume: it finished at {last} step {steps}.")
            return run
        from storyray.distributed.session import connect

        trainer = trainer_for(settings.system)  # first, since importing RLlib resets its logger
        with (
            connect(address, run.path / "logs"),
            advising_on_memory(run, lambda: how_to_continue(run.path, run)),
        ):
            trainer(run, material, run.record == earlier, on_progress)
    return run
