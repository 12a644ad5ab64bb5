"""Shows training progress on standard error: live in a terminal, and as plain lines elsewhere."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from storyray.evaluation.tables import format_number
from storyray.training.progress import Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 15
_LABELS = {
    "loss": "loss",
    "reinforce_loss": "policy loss",
    "reward": "reward",
    "validation/own_reward": "held-out own reward",
    "discriminator_loss": "discriminator loss",
    "discriminator_accuracy": "discriminator accuracy",
    "validation/perplexity": "held-out perplexity",
    "validation/distinct_2": "held-out distinct-2",
    "validation/discriminator_accuracy": "held-out accuracy",
    "neighbour_loss": "loss",
    "validation/next_event": "held-out next event",
    "return": "return",
    "critic_loss": "critic loss",
    "validation/return": "return with no noise",
    "validation/events": "events",
    "validation/resemblance": "held-out resemblance",
}


def say(message: str, style: str | None = None) -> None:
    console.print(Text(_without_controls(message)), style=style)


def _without_controls(text: str) -> str:
    """Removes control codes, with which text from a file or a model could drive the terminal."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


class ConsoleHandler(logging.Handler):
    """Logs through the console, so that a message appears above the live display."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno > logging.INFO else None)


class _PhaseStatus:
    """The current phase's latest metrics, its latest sample and the time that it has left."""

    def __init__(self) -> None:
        self._phase, self._metrics, self._step_seconds = "", dict[str, float](), 0.0
        self.sample = ""

    def update(self, progress: Progress) -> None:
        step_seconds = progress.metrics["seconds/step"]
        if progress.phase != self._phase:
            self._phase, self._metrics, self._step_seconds = progress.phase, {}, step_seconds
        self._step_seconds += 0.2 * (step_seconds - self._step_seconds)
        self._metrics |= progress.metrics
        self.sample = progress.sample or self.sample
        left = timedelta(seconds=round((progress.steps - progress.step) * self._step_seconds))
        self.position = f"{progress.phase} {progress.step}/{progress.steps}, {left} left"

    @property
    def summary(self) -> str:
        return ", ".join(
            f"{label} {format_number(self._metrics[name], '.3f')}"
            for name, label in _LABELS.items()
            if name in self._metrics
        )


@contextmanager
def show_progress() -> Iterator[Callable[[Progress], None]]:
    status, last_printed = _PhaseStatus(), -float("inf")

    def print_line(progress: Progress) -> None:
        nonlocal last_printed
        status.update(progress)
        if progress.sample or time.monotonic() - last_printed > _SECONDS_BETWEEN_LINES:
            last_printed = time.monotonic()
            console.print(f"{status.position}: {status.summary}")
        if progress.sample:
            say(f"  {progress.sample}")

    def redraw(progress: Progress) -> None:
        status.update(progress)
        if progress.step == progress.steps:
            console.print(f"{progress.phase} done: {status.summary}")
            if progress.sample:
                say(f"  {progress.sample}", "italic")
            live.update("", refresh=True)
            return
        heading = Table.grid(padding=(0, 2))
        heading.add_row(ProgressBar(progress.steps, progress.step, width=30), status.position)
        # A live display crops whatever it is not told to wrap.
        details = Text(f"{status.summary}\n", no_wrap=False, overflow="fold")
        details.append(_without_controls(status.sample), "italic")
        live.update(Group(heading, details), refresh=True)

    if not console.is_terminal:
        yield print_line
        return
    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield redraw


@contextmanager
def resumable() -> Iterator[Callable[[Progress], None]]:
    """Shows progress, and says how to resume if the user stops the command."""
    try:
        with show_progress() as show:
            yield show
    except KeyboardInterrupt:
        console.print("Stopped. The same command resumes from the last checkpoint.")
        raise
