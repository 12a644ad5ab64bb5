"""The one training loop: it steps, logs, validates and checkpoints each phase of a run."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from storyray.errors import diverged
from storyray.models.weights import add_prefix, strip_prefix
from storyray.rewards.process import closing_functions
from storyray.runs.checkpoints import Checkpoint
from storyray.runs.run import Run
from storyray.training.data_parallel import DistContext
from storyray.training.phase import Phase
from storyray.training.progress import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainLoop:
    """Every data-parallel rank runs this. Only the main rank writes to the run and reports."""

    run: Run[Any, Any]
    dist: DistContext
    report: Callable[[Progress], None]

    @closing_functions()
    def fit(
        self, make_phase: Callable[[str, int], Phase], resumed: bool, until: str | None
    ) -> None:
        """Trains the unfinished phases up to `until`, each from its latest checkpoint.

        `make_phase` is given a phase's name and the number of its steps that are done. `resumed`
        says that the run existed before, even if it never reached a checkpoint.
        """
        for number, name in enumerate(self.run.unfinished_phases(until=until)):
            checkpoint = self.run.checkpoints.latest(name)
            start = checkpoint.step if checkpoint else 0
            if number == 0 and (start or resumed):
                log.info(f"Resuming from {name} step {start}.")
            phase = make_phase(name, start)
            if checkpoint:
                for part, holder in _stateful_parts(phase).items():
                    holder.load_state_dict(strip_prefix(part, checkpoint.tensors))
            elapsed = float(checkpoint.tensors["seconds"]) if checkpoint else 0.0
            self.dist.barrier()  # every rank has read the folder before the main rank changes it
            self._fit_phase(name, phase, start, began=time.monotonic() - elapsed)
            self.dist.barrier()  # the models are saved before any rank loads them

    def _fit_phase(self, name: str, phase: Phase, start: int, began: float) -> None:
        run, steps, best, every = self.run, phase.steps, phase.best, phase.validate_every
        last_logged, last_saved, settings = start, time.monotonic(), run.settings.logging
        main = self.dist.is_main
        with run.metrics.writer(name, start) if main else contextlib.nullcontext() as writer:
            if best and start == 0:
                best.start(validation := phase.evaluate("validation"))
                if writer:
                    writer.append(0, _prefixed(validation))
            for step in range(start + 1, steps + 1):
                with phase.meter.timing("step"):
                    phase.step(step - 1)
                validating = step % every == 0 or step == steps
                if validating or step % settings.every == 0:
                    metrics, last_logged = phase.train_metrics(step - last_logged), step
                    if validating:
                        metrics |= _prefixed(validation := _validate(phase, step))
                    if best and step % every == 0:
                        best.update(step, validation)
                    if writer:
                        writer.append(step, metrics)
                        sample = phase.sample() if validating else None
                        self.report(Progress(name, step, steps, metrics, sample))
                now = time.monotonic()
                if writer and (now - last_saved >= settings.checkpoint_seconds or step == steps):
                    writer.flush()
                    run.checkpoints.save(_checkpoint(name, step, phase, now - began))
                    last_saved = now
        # A last step that falls between two checks is offered to `best` after the checkpoint. So a
        # run that is later extended chooses among the same models as an unbroken one.
        if best and steps % every:
            best.update(steps, validation if start < steps else _validate(phase, steps))
        test = partial(phase.evaluate, "test")
        results = best.finalize(steps, test) if best else test()
        _raise_if_diverged(results, lambda value: not math.isfinite(value))
        if main:
            phase.save()
            run.finish(name, {"steps": steps, "seconds": time.monotonic() - began, **results})


def _validate(phase: Phase, step: int) -> dict[str, float]:
    metrics = phase.evaluate("validation")
    _raise_if_diverged(metrics, math.isnan)  # an infinite perplexity is only drift, which is named
    return metrics | (phase.best.check(step, metrics) if phase.best else {})


def _raise_if_diverged(metrics: Mapping[str, float], is_bad: Callable[[float], bool]) -> None:
    """The last update can ruin a model, and no later gradient would show it."""
    for name, value in metrics.items():
        if is_bad(value):
            raise diverged(f"the held-out {name}")


def _prefixed(validation: Mapping[str, float]) -> dict[str, float]:
    return {f"validation/{name}": value for name, value in validation.items()}


def _stateful_parts(phase: Phase) -> dict[str, Any]:
    return {**phase.state, **({"best": phase.best} if phase.best else {})}


def _checkpoint(name: str, step: int, phase: Phase, seconds: float) -> Checkpoint:
    tensors = {"seconds": torch.tensor(seconds)}
    for part, holder in _stateful_parts(phase).items():
        tensors |= add_prefix(part, holder.state_dict())
    return Checkpoint(name, step, tensors)
