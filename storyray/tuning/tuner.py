"""Runs a sweep's trials on Ray Tune. The `SweepStore` replaces Tune's own pickled state."""

import contextlib
import io
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from storyray.distributed.actors.memory_kills import watching_memory
from storyray.distributed.cluster.capacity import await_resources, read_capacity
from storyray.distributed.cluster.placement import trial_slots
from storyray.distributed.session import environment
from storyray.errors import OutOfMemory, StoryrayError
from storyray.systems.out_of_memory import memory_advice
from storyray.tuning.pretraining import how_to_continue_sweep
from storyray.tuning.search import suggest
from storyray.tuning.store import Score, SweepStore, Trial
from storyray.tuning.sweep import Sweep, format_values
from storyray.tuning.trial import OBJECTIVE, PERCENT, run_trial

log = logging.getLogger(__name__)

_RESTARTS = 3  # of a trial whose process died, as on a spot instance


def trials_left(sweep: Sweep, store: SweepStore, retry_failed: bool = True) -> list[int]:
    """Returns the trials still to run. Failed ones are retried, as storage may have been down."""
    pending = ("unfinished", "failed") if retry_failed else ("unfinished",)
    ended = {trial.number for trial in store.trials() if trial.status not in pending}
    return [number for number in range(sweep.trials) if number not in ended]


def fit_trials(sweep: Sweep) -> tuple[dict[str, float], int]:
    """Returns each trial's resources, and how many trials run at once on the connected cluster."""
    capacity, wanted = read_capacity(), sweep.config.trial
    uses_gpus = sweep.base.system == "endings" and any(node.gpus for node in capacity.nodes)
    gpus = float(uses_gpus) if wanted.gpus is None else wanted.gpus
    resources = {"CPU": wanted.cpus, "GPU": gpus}
    if capacity.may_grow:  # Tune would wait for ever
        seconds = sweep.base.resources.wait_seconds
        await_resources([resources], seconds, "A trial", "trial.cpus or trial.gpus")
    return resources, trial_slots(wanted.cpus, gpus, capacity)


def run_trials(sweep: Sweep, store: SweepStore) -> None:
    """Runs trials until all have ended or the time budget is spent."""
    left, (resources, slots) = trials_left(sweep, store), fit_trials(sweep)
    slots, minutes = min(slots, len(left)), sweep.config.budget.minutes
    log.info(
        f"{len(left)} trials to run, {slots} at a time, each with {resources['CPU']:g} CPU and "
        f"{resources['GPU']:g} GPU."
    )
    trainable = partial(run_trial, sweep, store, "cuda" if resources["GPU"] else "cpu")
    variables = {
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # a reward function may open files in the working folder
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(slots),  # or an autoscaler would add one node at a time
    }
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        environment(variables),
        contextlib.redirect_stdout(io.StringIO()),  # Tune prints a banner even when silent
        _stopping_for_memory(sweep, store) as check_memory,
    ):
        recorder = _RecordTrials(sweep, store, check_memory)
        tune.Tuner(
            tune.with_resources(lambda config: trainable(config), resources),
            tune_config=tune.TuneConfig(
                search_alg=_ResumableSearcher(recorder, left),
                scheduler=_scheduler(sweep, list(recorder.trials.values())),
                num_samples=len(left),
                max_concurrent_trials=slots,
                time_budget_s=minutes and 60 * minutes,
                trial_dirname_creator=lambda trial: str(trial.config["number"]),
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                callbacks=[recorder],
                verbose=0,
                failure_config=tune.FailureConfig(max_failures=_RESTARTS),
            ),
        ).fit()
    if left := trials_left(sweep, store, retry_failed=False):
        if minutes is None or time.monotonic() - began < 60 * minutes:
            raise KeyboardInterrupt  # which Tune caught, to stop its trials
        log.warning(
            f"budget.minutes is spent with {len(left)} trials left. The same command goes on."
        )


@contextlib.contextmanager
def _stopping_for_memory(sweep: Sweep, store: SweepStore) -> Iterator[Callable[[], None]]:
    """Ends the sweep when a node's memory is spent, since the next trials would spend it again."""
    try:
        with watching_memory() as check_memory:
            yield check_memory
    except OutOfMemory as error:
        *_, last = sweep.base.PHASES
        raise StoryrayError(
            f"{memory_advice(error, sweep.base, last)} {how_to_continue_sweep(sweep, store)} Or "
            "raise trial.cpus, so that fewer trials run at once: the sweep then resumes in place."
        ) from None


def _scheduler(sweep: Sweep, earlier: list[Trial]) -> ASHAScheduler:
    """Returns ASHA with the ended trials replayed, so that a resumed sweep is as strict."""
    asha = sweep.config.asha
    scheduler: Any = ASHAScheduler(PERCENT, OBJECTIVE, "max", 100, 100 * asha.grace, asha.reduction)  # type: ignore[arg-type]
    for trial in (trial for trial in earlier if trial.status not in ("unfinished", "failed")):
        placeholder = SimpleNamespace(trial_id=f"earlier {trial.number}")
        scheduler.on_trial_add(None, placeholder)
        for score in trial.curve:
            result = {
                PERCENT: 100 * score.step / score.steps,
                OBJECTIVE: score.objective(sweep.sign),
            }
            scheduler.on_trial_result(None, placeholder, result)
    return scheduler  # type: ignore[no-any-return]


class _RecordTrials(tune.Callback):
    """Saves each trial's progress to the store, and logs it."""

    def __init__(self, sweep: Sweep, store: SweepStore, check_memory: Callable[[], None]) -> None:
        self._sweep, self._store, self._check_memory = sweep, store, check_memory
        self.trials = {trial.number: trial for trial in store.trials()}

    def start(self, number: int) -> Trial:
        verb = "resumes" if number in self.trials else "starts"
        if number not in self.trials:
            values = suggest(self._sweep, number, list(self.trials.values()))
            self.trials[number] = Trial(number, values)
        record = self.trials[number]
        record.status, record.error = "unfinished", None
        self._save_and_log(record, f"{verb}: {format_values(record.values)}")
        return record

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        record = self.trials[trial.config["number"]]
        record.seconds = result.get("seconds", record.seconds)
        if "failure" in result:
            self._fail(record, result["failure"])
        elif "kept" in result:
            record.start, record.kept = Score(**result["start"]), Score(**result["kept"])
            record.status = "finished" if record.kept.step else "reverted"
            self._save_and_log(record, f"finished, and kept {self._format(record.kept)}")
        elif "score" in result:
            score = Score(**result["score"])
            record.curve = [*(each for each in record.curve if each.step < score.step), score]
            self._save_and_log(record, f"is at {self._format(score)}")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if (record := self.trials[trial.config["number"]]).status == "unfinished":
            record.status = "stopped"
            self._save_and_log(record, "is behind the others, and is stopped")

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._check_memory()  # so that Tune does not restart a trial that was killed for its memory

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        message = f"Its process died {_RESTARTS + 1} times. It may need more memory than it has."
        self._fail(self.trials[trial.config["number"]], message)

    def _fail(self, trial: Trial, error: str) -> None:
        trial.status, trial.error = "failed", error
        self._save_and_log(trial, f"failed: {error.strip().splitlines()[-1].rstrip('.')}")

    def _format(self, score: Score) -> str:
        return f"step {score.step} of {score.steps}, with {self._sweep.metric} {score.value:.4g}"

    def _save_and_log(self, trial: Trial, event: str) -> None:
        self._store.record(trial)
        log.info(f"Trial {trial.number} {event}.")


class _ResumableSearcher(Searcher):
    """Gives Tune the trials that are left, each with its recorded settings if it has any."""

    def __init__(self, recorder: _RecordTrials, numbers: list[int]) -> None:
        super().__init__(OBJECTIVE, "max")
        self._recorder, self._numbers = recorder, iter(numbers)

    def suggest(self, trial_id: str) -> Any:
        if (number := next(self._numbers, None)) is None:
            return Searcher.FINISHED
        return {"number": number, "values": list(self._recorder.start(number).values.items())}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Does nothing: the callback records results."""
