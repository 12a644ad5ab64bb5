"""Running a sweep's trials on Ray Tune, with the ledger in place of Tune's own pickled state."""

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
from storyray.distributed.cluster.capacity import await_room, read_capacity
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


def trials_left(sweep: Sweep, store: SweepStore, again: bool = True) -> list[int]:
    """Failed ones are tried `again`, since the cause may have been a disk or a bucket."""
    open_ = ("unfinished", "failed") if again else ("unfinished",)
    ended = {trial.number for trial in store.trials() if trial.status not in open_}
    return [number for number in range(sweep.trials) if number not in ended]


def fit_trials(sweep: Sweep) -> tuple[dict[str, float], int]:
    """Each trial's resources, and how many run at once on the connected cluster."""
    capacity, wanted = read_capacity(), sweep.config.trial
    uses_gpus = sweep.base.system == "endings" and any(node.gpus for node in capacity.nodes)
    gpus = float(uses_gpus) if wanted.gpus is None else wanted.gpus
    resources = {"CPU": wanted.cpus, "GPU": gpus}
    if capacity.may_grow:  # Tune would wait for ever
        await_room(
            [resources], sweep.base.resources.wait_seconds, "A trial", "trial.cpus or trial.gpus"
        )
    return resources, trial_slots(wanted.cpus, gpus, capacity)


def run_trials(sweep: Sweep, store: SweepStore) -> None:
    """Until all have ended or the time is spent."""
    left, (resources, slots) = trials_left(sweep, store), fit_trials(sweep)
    slots, minutes = min(slots, len(left)), sweep.config.budget.minutes
    log.info(
        f"{len(left)} trials to run, {slots} at a time, each with {resources['CPU']:g} CPU and "
        f"{resources['GPU']:g} GPU."
    )
    recorder = _RecordTrials(sweep, store)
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
                callbacks=[_MemoryCheck(check_memory), recorder],
                verbose=0,
                failure_config=tune.FailureConfig(max_failures=_RESTARTS),
            ),
        ).fit()
    if left := trials_left(sweep, store, again=False):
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


class _MemoryCheck(tune.Callback):
    """Keeps Tune from restarting a trial that was killed for its memory."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._check()


def _scheduler(sweep: Sweep, earlier: list[Trial]) -> ASHAScheduler:
    """It is shown the trials that have ended, so that a resumed sweep is as strict as before."""
    asha = sweep.config.asha
    scheduler: Any = ASHAScheduler(PERCENT, OBJECTIVE, "max", 100, 100 * asha.grace, asha.reduction)  # type: ignore[arg-type]
    for trial in (trial for trial in earlier if trial.status not in ("unfinished", "failed")):
        stand_in = SimpleNamespace(trial_id=f"earlier {trial.number}")
        scheduler.on_trial_add(None, stand_in)
        for score in trial.curve:
            result = {PERCENT: 100 * score.step / score.steps, OBJECTIVE: sweep.sign * score.value}
            scheduler.on_trial_result(None, stand_in, result)
    return scheduler  # type: ignore[no-any-return]


class _RecordTrials(tune.Callback):
    """Keeps the ledger, and says what happens."""

    def __init__(self, sweep: Sweep, store: SweepStore) -> None:
        self._sweep, self._store = sweep, store
        self.trials = {trial.number: trial for trial in store.trials()}

    def open(self, number: int) -> Trial:
        verb = "resumes" if number in self.trials else "starts"
        if number not in self.trials:
            self.trials[number] = Trial(
                number, suggest(self._sweep, number, list(self.trials.values()))
            )
        self.trials[number].status, self.trials[number].error = "unfinished", None
        self._note(self.trials[number], f"{verb}: {format_values(self.trials[number].values)}")
        return self.trials[number]

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        ours = self.trials[trial.config["number"]]
        ours.seconds = result.get("seconds", ours.seconds)
        if "failure" in result:
            self._fail(ours, result["failure"])
        elif "kept" in result:
            ours.start, ours.kept = Score(**result["start"]), Score(**result["kept"])
            ours.status = "finished" if ours.kept.step else "reverted"
            self._note(ours, f"finished, and kept {self._shown(ours.kept)}")
        elif "score" in result:
            score = Score(**result["score"])
            ours.curve = [*(each for each in ours.curve if each.step < score.step), score]
            self._note(ours, f"is at {self._shown(score)}")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if (ours := self.trials[trial.config["number"]]).status == "unfinished":
            ours.status = "stopped"
            self._note(ours, "is behind the others, and is stopped")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        message = f"Its process died {_RESTARTS + 1} times. It may need more memory than it has."
        self._fail(self.trials[trial.config["number"]], message)

    def _fail(self, trial: Trial, error: str) -> None:
        trial.status, trial.error = "failed", error
        self._note(trial, f"failed: {error.strip().splitlines()[-1].rstrip('.')}")

    def _shown(self, score: Score) -> str:
        return f"step {score.step} of {score.steps}, with {self._sweep.metric} {score.value:.4g}"

    def _note(self, trial: Trial, news: str) -> None:
        self._store.record(trial)
        log.info(f"Trial {trial.number} {news}.")


class _ResumableSearcher(Searcher):
    def __init__(self, recorder: _RecordTrials, numbers: list[int]) -> None:
        super().__init__(OBJECTIVE, "max")
        self._recorder, self._numbers = recorder, iter(numbers)

    def suggest(self, trial_id: str) -> Any:
        if (number := next(self._numbers, None)) is None:
            return Searcher.FINISHED
        return {"number": number, "values": list(self._recorder.open(number).values.items())}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The clerk has seen to it."""
