"""Tells a user whose run is out of memory which setting to lower, and how to go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from storyray.config.loading import flatten
from storyray.errors import OutOfMemory, StoryrayError, catching_memory_errors
from storyray.runs.run import Run
from storyray.storage import StoragePath
from storyray.systems.recipes import AnySettings
from storyray.systems.replacing import is_free

# The settings to lower, by phase and role. None of them affects an earlier phase, so the
# finished ones can always be reused.
_TO_LOWER = {
    ("mle", None): ("mle.batch_size", "data.max_context_tokens"),
    ("discriminator", None): ("discriminator.batch_size",),
    ("adversarial", "trainer"): ("adversarial.batch_size",),
    ("adversarial", None): ("adversarial.rollouts", "adversarial.batch_size"),
    ("skipgram", None): ("skipgram.batch_size", "data.max_stories"),
    ("ddpg", "env runner"): ("ddpg.episodes",),
    ("ddpg", None): ("ddpg.replay", "ddpg.batch_size", "ddpg.episodes"),
}


@contextmanager
def advising_on_memory(run: Run[Any, Any], next_step: Callable[[], str]) -> Iterator[None]:
    """Adds advice to a memory error from training `run`. `next_step` says how to act on it."""
    try:
        with catching_memory_errors():
            yield
    except OutOfMemory as error:
        *_, last = run.settings.PHASES
        phase = next(iter(run.unfinished_phases()), last)
        raise StoryrayError(f"{memory_advice(error, run.settings, phase)} {next_step()}") from None


def memory_advice(error: OutOfMemory, settings: AnySettings, phase: str) -> str:
    """Says who ran out of memory in `phase`, and which settings to lower."""
    keys, values = _TO_LOWER.get((phase, error.role), _TO_LOWER[phase, None]), flatten(settings)
    choices = (f"{key} (now {values[key]})" for key in keys if key not in settings.unused)
    return f"{str(error).rstrip('.')} in the {phase} phase. Lower {' or '.join(choices)}."


def how_to_continue(out: StoragePath, reusable: Run[Any, Any] | None) -> str:
    """Says how to change a setting of the run or sweep in `out`, and lose no finished phase."""
    if is_free(out):
        return "Nothing has been trained in this --out, so the corrected command can use it."
    if reusable is None or not reusable.results:
        return "Give the corrected command a new --out."
    phases = " and ".join(list(reusable.results)[: len(reusable.settings.PHASES) - 1])
    return (
        f"To keep the finished {phases} training, give the corrected command "
        f"--from {reusable.path} and a new --out."
    )
