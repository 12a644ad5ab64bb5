"""A run's metrics, as JSON Lines and as TensorBoard events."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from storyray.runs.files import read_text, write_atomically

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
    run: Path
    phases: Sequence[str]

    @property
    def file(self) -> Path:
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
    def writer(self, phase: str, step: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        """Appends rows to `phase`, having dropped those after `step`, which will be redone."""
        from tensorboardX import SummaryWriter

        order = self.phases.index
        here = (order(phase), step or -1)  # a phase that starts afresh redoes its step 0
        kept = [row for row in self.rows() if (order(row["phase"]), row["step"]) <= here]
        self.replace(kept)
        for stale in (self.run / "tensorboard").glob("events.out.*"):
            stale.unlink()

        def plot(row: Row) -> None:
            for name, value in row.items():
                if name not in _LABELS:
                    events.add_scalar(f"{row['phase']}/{name}", value, row["step"], row["time"])

        def append(step: int, values: Mapping[str, float]) -> None:
            row = {"phase": phase, "step": step, "time": round(time.time(), 2), **values}
            print(json.dumps(row), file=lines, flush=True)
            plot(row)

        with (
            SummaryWriter(str(self.run / "tensorboard"), flush_secs=20) as events,
            self.file.open("a", encoding="utf-8") as lines,
        ):
            for row in kept:
                plot(row)
            yield append
