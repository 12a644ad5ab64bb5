"""A run's metrics, as JSON Lines and as TensorBoard events."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from storyray.runs.files import read_text, staged, write_atomically
from storyray.storage import StoragePath, writing

Row = dict[str, Any]
_LABELS = ("phase", "step", "time")

PROBLEMS = {
    "collapsed": "The generator collapsed by step {step}: its endings have under half the variety "
    "that they began with. Lower adversarial.learning_rate, or raise adversarial.teacher_forcing.",
    "drifted": "The generator drifted from human text by step {step}: its perplexity passed "
    "adversarial.max_drift. Raise adversarial.teacher_forcing or adversarial.kl.",
    "saturated": "The discriminator saturated by step {step}: it prefers the human ending 95% of "
    "the time, so its rewards say little. Lower adversarial.d_steps, or pre-train the generator "
    "for longer.",
    "flat": "The rewards were flat up to step {step}: they were equal for all that was compared, "
    "so they have taught nothing. Check the reward functions and their weights.",
}
"""What each `validation/` flag of reinforcement learning means, and its cure."""


@dataclass(frozen=True)
class Metrics:
    """A run's log of metrics, with one row for each phase and logged step."""

    run: StoragePath
    phases: Sequence[str]

    @property
    def file(self) -> StoragePath:
        return self.run / "metrics.jsonl"

    def rows(self) -> list[Row]:
        """Returns the rows, skipping any line that a dying process left unfinished."""
        lines = read_text(self.file).split("\n")[:-1] if self.file.exists() else []
        rows = []
        for line in lines:
            with suppress(json.JSONDecodeError):  # as a power cut leaves one
                rows.append(json.loads(line))
        return rows

    def problems(self) -> list[str]:
        """Describes each of `PROBLEMS` that occurred, with the step at which it first did."""
        rows = self.rows()
        return [
            message.format(step=steps[0])
            for name, message in PROBLEMS.items()
            if (steps := [row["step"] for row in rows if row.get(f"validation/{name}")])
        ]

    def replace(self, rows: list[Row]) -> None:
        write_atomically(self.file, "".join(json.dumps(row) + "\n" for row in rows))

    @contextmanager
    def writer(self, phase: str, step: int) -> Iterator["MetricsWriter"]:
        """Yields a writer for `phase`. Rows after `step` are dropped, since they will be redone."""
        order = self.phases.index
        here = (order(phase), step or -1)  # a phase that starts afresh redoes its step 0
        kept = [row for row in self.rows() if (order(row["phase"]), row["step"]) <= here]
        for stale in (self.run / "tensorboard").glob("events.out.*"):
            stale.unlink()
        with staged(self.run) as (folder, publish):
            Metrics(folder, self.phases).replace(kept)
            with closing(MetricsWriter(phase, folder / self.file.name, publish)) as writer:
                for row in kept:
                    writer.write_event(row)
                yield writer


class MetricsWriter:
    def __init__(self, phase: str, file: Path, publish: Callable[[], None]) -> None:
        # SummaryWriter writes from a thread. On a full disk that dies, and its caller hangs.
        from tensorboardX.event_file_writer import EventsWriter

        self._phase, self._file, self._publish = phase, file, publish
        self._tensorboard = file.with_name("tensorboard")
        with writing(self._tensorboard):
            self._tensorboard.mkdir(exist_ok=True)
            self._events = EventsWriter(str(self._tensorboard / "events"))

    def append(self, step: int, values: Mapping[str, float]) -> None:
        row = {"phase": self._phase, "step": step, "time": round(time.time(), 2), **values}
        with writing(self._file), self._file.open("a", encoding="utf-8", newline="") as lines:
            print(json.dumps(row), file=lines)
        self.write_event(row)
        with writing(self._tensorboard):
            self._events.flush()

    def write_event(self, row: Row) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=row["time"], step=row["step"])
        for name in (name for name in row if name not in _LABELS):
            event.summary.value.add(tag=f"{row['phase']}/{name}", simple_value=row[name])
        with writing(self._tensorboard):
            self._events.write_event(event)

    def flush(self) -> None:
        """Uploads the rows to a run in a bucket. Call it before saving a checkpoint."""
        self._publish()

    def close(self) -> None:
        with suppress(OSError):  # every row has been flushed, or its failure has been raised
            self._events.close()
