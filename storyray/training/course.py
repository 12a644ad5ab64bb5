"""Runs a run's unfinished phases, with their metrics and checkpoints."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from storyray.errors import diverged
from storyray.rewards.function import closing_functions
from storyray.runs.checkpoints import Checkpoint
from storyray.runs.folder import Run
from storyray.training.learner import within
from storyray.training.meter import Meter
from storyray.training.progress import Progress
from storyray.training.team import Team

log = logging.getLogger(__name__)


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor], /) -> Any: ...


class Lesson(Protocol):
    """A phase of either system, as a course sees it."""

    steps: int
    every: int
    """Steps between validations."""
    state: Mapping[str, Stateful]
    """All that changes from step to step: what a checkpoint holds."""
    meter: Meter

    def begin(self) -> dict[str, float]:
        """Validation figures before the first step, if there are any."""
        return {}

    def step(self, index: int) -> None:
        """Trains, and tells the meter how it went."""

    def figures(self, steps: int) -> dict[str, float]:
        """Of the `steps` since the last call."""
        return self.meter.read(steps)

    def validate(self, done: int) -> dict[str, float]: ...

    def consider(self, done: int, figures: Mapping[str, float]) -> None:
        """In a phase that keeps its best model: the present one, by its validation `figures`."""

    def sample(self) -> str:
        """A line of the model's work, for whoever is watching."""

    def conclude(self) -> dict[str, float]:
        """Settles on the models to save, and gives their test figures."""

    def save(self) -> None: ...


@dataclass(frozen=True)
class Course:
    """Everyone in the team follows it. The leader alone writes to the run and reports."""

    run: Run[Any, Any]
    team: Team
    report: Callable[[Progress], None]

    @closing_functions()
    def follow(
        self, lesson_of: Callable[[str, int], Lesson], resumed: bool, until: str | None
    ) -> None:
        """`lesson_of` is given a phase's name and the steps that are done. `resumed` says that the
        run was there before, even if it never reached a checkpoint. `until` is the last phase."""
        for number, name in enumerate(self.run.unfinished_phases(until=until)):
            checkpoint = self.run.checkpoints.latest(name)
            start = checkpoint.step if checkpoint else 0
            if number == 0 and (start or resumed):
                log.info(f"Resuming from {name} step {start}.")
            lesson = lesson_of(name, start)
            if checkpoint:
                for part, holder in lesson.state.items():
                    holder.load_state_dict(within(part, checkpoint.tensors))
            earlier = float(checkpoint.tensors["seconds"]) if checkpoint else 0.0
            self.team.meet()  # everyone has read the folder before the leader changes it
            self._take(name, lesson, start, began=time.monotonic() - earlier)
            self.team.meet()  # the models are saved before anyone loads them

    def _take(self, name: str, lesson: Lesson, start: int, began: float) -> None:
        run, leads, steps = self.run, self.team.leads, lesson.steps
        logged, saved, rhythm = start, time.monotonic(), run.settings.logging
        with run.metrics.writer(name, start) if leads else contextlib.nullcontext() as rows:
            if start == 0 and (first := lesson.begin()) and rows is not None:
                rows.append(0, _validation(first))
            for done in range(start + 1, steps + 1):
                with lesson.meter.timing("step"):
                    lesson.step(done - 1)
                validating = done % lesson.every == 0 or done == steps
                if validating or done % rhythm.every == 0:
                    metrics, logged = lesson.figures(done - logged), done
                    if validating:
                        checked = _sound(lesson.validate(done), math.isnan)
                        metrics |= _validation(checked)
                        if done % lesson.every == 0:
                            lesson.consider(done, checked)
                    if rows is not None:
                        rows.append(done, metrics)
                        sample = lesson.sample() if validating else None
                        self.report(Progress(name, done, steps, metrics, sample))
                now = time.monotonic()
                if rows is not None and (now - saved >= rhythm.checkpoint_seconds or done == steps):
                    rows.store()
                    run.checkpoints.save(_checkpoint(name, done, lesson, now - began))
                    saved = now
        # A last step between two checks is considered only now, and so stays out of the checkpoint:
        # a run that is given more steps then chooses among the same models as an unbroken one.
        if steps % lesson.every:
            lesson.consider(steps, checked if start < steps else lesson.validate(steps))
        figures = _sound(lesson.conclude(), lambda value: not math.isfinite(value))
        if leads:
            lesson.save()
            run.finish(name, {"steps": steps, "seconds": time.monotonic() - began, **figures})


def _sound(figures: dict[str, float], is_bad: Callable[[float], bool]) -> dict[str, float]:
    """The last update can ruin a model with no gradient left to show it. A perplexity that
    overflows in mid-phase is only drift, from which an earlier model is kept."""
    for name, value in figures.items():
        if is_bad(value):
            raise diverged(f"the held-out {name}")
    return figures


def _validation(figures: Mapping[str, float]) -> dict[str, float]:
    return {f"validation/{name}": value for name, value in figures.items()}


def _checkpoint(name: str, step: int, lesson: Lesson, seconds: float) -> Checkpoint:
    tensors = {
        f"{part}.{key}": value
        for part, holder in lesson.state.items()
        for key, value in holder.state_dict().items()
    }
    return Checkpoint(name, step, tensors | {"seconds": torch.tensor(seconds)})
