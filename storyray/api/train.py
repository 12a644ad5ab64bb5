"""`storyray train`."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from storyray.config.formats import resolve_command
from storyray.data.sources import Data, rereadable
from storyray.distributed.dispatch import checked_output, trainer_for
from storyray.storage import locate
from storyray.systems.recipes import AnySettings, load_settings
from storyray.training.progress import Progress

if TYPE_CHECKING:
    from storyray.runs.run import Run

log = logging.getLogger(__name__)


def train(
    recipe: str | Path,
    data: Data,
    out: str | Path,
    overrides: Iterable[str] = (),
    *,
    reuse: str | Path | None = None,
    address: str | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> "Run[Any, Any]":
    """Trains `recipe` on `data` into the folder `out`, or resumes the run that is there.

    `data` names the stories, or is a list, a `datasets.Dataset` or a data frame of them.
    `overrides` are `key=value` strings. `reuse` is a run whose finished pre-training is taken
    over. `address` is a Ray cluster to join.
    """
    data = rereadable(data)
    settings = resolve_command(
        partial(load_settings, recipe, list(overrides)),
        locate(out) / "run.json",
        partial(_would_replace, data, out, reuse),
    )
    # Imported only now, so that a misspelt setting is refused before torch and Ray have loaded.
    from storyray.api.checks import check_run
    from storyray.systems.opening import open_for_training
    from storyray.systems.out_of_memory import advising_on_memory, how_to_continue
    from storyray.systems.runs import RUNS

    run = RUNS[settings.system].at(out)
    source = None if reuse is None else run.at(reuse)
    earlier_record = run.record if run.exists else None
    # A finished run needs neither the machine nor the models that trained it.
    if earlier_record is None or run.unfinished_phases(settings):
        check_run(settings, run.path, address, reuse)
    with (
        checked_output(run.path, address, settings.own_rewards),
        open_for_training(run, settings, data, source) as train_data,
    ):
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
            trainer(run, train_data, run.record == earlier_record, on_progress)
    return run


def _would_replace(
    data: Data, out: str | Path, reuse: str | Path | None, settings: AnySettings
) -> bool:
    from storyray.systems.opening import would_replace
    from storyray.systems.runs import RUNS

    run = RUNS[settings.system].at(out)
    return would_replace(run, settings, data, None if reuse is None else run.at(reuse))
