"""A run's metrics, as JSON Lines and as TensorBoard events."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from storyray.runs.files import read_text, staged, write_atomically
from storyray.storage import Place

Row = dict[str, Any]
_LABELS = ("phase", "step", "time")

TROUBLES = {
    "collapsed": "The generator collapsed by step {step}: its endings have under half the variety "
    "that they began with. Lower adversarial.learning_rate, or raise adversarial.teacher_forcing.",
    "drifted": "The generator drifted from human text by step {step}: its perplexity passed "
    "adversarial.max_drift. Raise adversarial.teacher_forcing or adversarial.kl.",
    "saturated": "The discriminator saturated by step {step}: it is right 95% of the time, so its "
    "rewards say little. Lower adversarial.d_steps, or pre-train the generator for longer.",
}
"""What each `validation/` flag of the adversarial phase means, and its cure."""


@dataclass(frozen=True)
class Metrics:
    run: Place
    phases: Sequence[str]

    @property
    def file(self) -> Place:
        return self.run / "metrics.jsonl"

    def rows(self) -> list[Row]:
        """A line that a dying process left unfinished is not a row."""
        lines = read_text(self.file).split("\n")[:-1] if self.file.exists() else []
        return [json.loads(line) for line in lines]

    def troubles(self) -> list[str]:
        """What went wrong in the adversarial phase, each with the step at which it first did."""
        rows = self.rows()
        return [
            message.format(step=steps[0])
            for name, message in TROUBLES.items()
            if (steps := [row["step"] for row in rows if row.get(f"validation/{name}")])
        ]

    def replace(self, rows: list[Row]) -> None:
        write_atomically(self.file, "".join(json.dumps(row) + "\n" for row in rows))

    @contextmanager
    def writer(self, phase: str, step: int) -> Iterator["MetricsWriter"]:
        """Appends rows to `phase`, having dropped those after `step`, which will be redone."""
        from tensorboardX import SummaryWriter

        order = self.phases.index
        here = (order(phase), step or -1)  # a phase that starts afresh redoes its step 0
        kept = [row for row in self.rows() if (order(row["phase"]), row["step"]) <= here]
        for stale in (self.run / "tensorboard").glob("events.out.*"):
            stale.unlink()
        with staged(self.run) as (folder, publish):
            Metrics(folder, self.phases).replace(kept)
            with (
                SummaryWriter(str(folder / "tensorboard"), flush_secs=20) as events,
                (folder / self.file.name).open("a", encoding="utf-8", newline="") as lines,
            ):
                writer = MetricsWriter(phase, lines, events, publish)
                for row in kept:
                    writer.plot(row)
                yield writer


class MetricsWriter:
    def __init__(self, phase: str, lines: TextIO, events: Any, publish: Callable[[], None]) -> None:
        self._phase, self._lines, self._events, self._publish = phase, lines, events, publish

    def append(self, step: int, values: Mapping[str, float]) -> None:
        row = {"phase": self._phase, "step": step, "time": round(time.time(), 2), **values}
        print(json.dumps(row), file=self._lines, flush=True)
        self.plot(row)

    def plot(self, row: Row) -> None:
        for name, value in row.items():
            if name not in _LABELS:
                self._events.add_scalar(f"{row['phase']}/{name}", value, row["step"], row["time"])

    def store(self) -> None:
        """To be called before a checkpoint, whose rows must not be lost when it is not."""
        self._events.flush()
        self._publish()
