"""`storyray tune`."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from storyray.config.formats import resolve_command
from storyray.config.loading import to_yaml
from storyray.data.sources import Data, rereadable
from storyray.distributed.dispatch import checked_output, trainer_for
from storyray.errors import StoryrayError
from storyray.storage import locate
from storyray.training.progress import Progress
from storyray.tuning.sweep import Sweep, format_values, load_sweep

if TYPE_CHECKING:
    from storyray.runs.run import Run
    from storyray.tuning.result import SweepResult
    from storyray.tuning.store import SweepStore


def tune(
    sweep: str | Path,
    data: Data,
    out: str | Path,
    overrides: Iterable[str] = (),
    *,
    reuse: str | Path | None = None,
    address: str | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> "SweepResult":
    """Runs `sweep` on `data` into the folder `out`, or resumes the one that is there.

    It leaves `best.yaml`, a recipe, and `report.html`. The other arguments are as in `train`, and
    `on_progress` follows the pre-training that all trials share.
    """
    data = rereadable(data)
    loaded = resolve_command(
        partial(load_sweep, sweep, list(overrides)),
        locate(out) / "sweep.json",
        partial(_would_replace, data, out, reuse),
    )
    # Imported only now, so that a misspelt setting is refused before torch and Ray have loaded.
    from storyray.api.checks import check_sweep
    from storyray.runs.files import write_atomically
    from storyray.systems.runs import RUNS
    from storyray.tuning.report import render_sweep
    from storyray.tuning.result import SweepResult
    from storyray.tuning.store import SweepStore
    from storyray.tuning.tuner import trials_left

    first = next(iter(loaded.base.PHASES))
    if reuse is not None and loaded.swept_by(first):
        raise StoryrayError(
            f"--from has nothing to give: {', '.join(loaded.swept_by(first))} changes {first}."
        )
    store = SweepStore(locate(out))
    source = None
    # A finished sweep needs nothing more from its models or the run that it reused.
    if trials_left(loaded, store):
        check_sweep(loaded, store.folder, address, reuse)
        source = None if reuse is None else RUNS[loaded.base.system].open(reuse)
    with (
        checked_output(store.folder, address, loaded.base.own_rewards),
        store.open_for_training(loaded, data, source),
    ):
        if trials_left(loaded, store):
            _train_and_search(loaded, store, source, address, on_progress)
        result = SweepResult(loaded, store.trials(), store.folder)
        write_atomically(store.folder / "report.html", render_sweep(result))
        if result.best is None:
            errors = [f" Trial {t.number} failed: {t.error}" for t in result.trials if t.error]
            message = "No trial finished with a trained model, so there is no best.yaml."
            raise StoryrayError("".join([message, *errors[:1]]))
        values = " ".join(format_values(result.best.values).split())
        recipe = to_yaml(loaded.settings(result.best.values))
        write_atomically(
            store.folder / "best.yaml", f"# Trial {result.best.number}: {values}\n{recipe}"
        )
    return result


def _would_replace(data: Data, out: str | Path, reuse: str | Path | None, sweep: Sweep) -> bool:
    from storyray.systems.runs import RUNS
    from storyray.tuning.store import SweepStore

    source = None if reuse is None else RUNS[sweep.base.system].at(reuse)
    return SweepStore(locate(out)).would_replace(sweep, data, source)


def _train_and_search(
    sweep: Sweep,
    store: "SweepStore",
    source: "Run[Any, Any] | None",
    address: str | None,
    on_progress: Callable[[Progress], None],
) -> None:
    from storyray.distributed.session import connect
    from storyray.tuning.pretraining import pretrain, shared_phases
    from storyray.tuning.tuner import fit_trials, run_trials

    trainer = trainer_for(sweep.base.system)

    @cache
    def start_ray() -> None:
        """Starts Ray once, as late as possible, so that --from and the data are checked first."""
        stack.enter_context(connect(address, store.folder / "logs"))
        fit_trials(sweep)  # what can never fit a cluster is refused before pre-training

    def train(run: Any, train_data: Any, resumed: bool, until: str) -> None:
        start_ray()
        trainer(run, train_data, resumed, on_progress, until)

    with ExitStack() as stack:
        # What all trials share is trained by the whole cluster, as `train` would.
        for phase in (phase for phase in shared_phases(sweep) if not sweep.swept_by(phase)):
            pretrain(sweep, store, phase, {}, source, train)
        start_ray()
        run_trials(sweep, store)
