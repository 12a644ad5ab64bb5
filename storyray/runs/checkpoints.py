"""Checkpoints: one file each, with all that a phase needs to resume exactly.

That is weights, optimiser moments, and the baseline or the replay buffer. Batches, random numbers
and learning rates are functions of the step, so the step is all that they need.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from storyray.errors import StoryrayError
from storyray.runs.files import read_tensors, write_tensors
from storyray.storage import StoragePath, Unreachable

log = logging.getLogger(__name__)

_CHECKPOINTS_KEPT = 2
_FORMAT_1_PREFIXES = {
    "keeper.closeness": "best.score",
    "keeper.first.": "best.initial.",
    "keeper.": "best.",
    "best.actor.": "best.weights.",
}


@dataclass(frozen=True)
class Checkpoint:
    phase: str
    step: int
    """The number of the phase's steps that are done."""
    tensors: Mapping[str, Tensor]


@dataclass(frozen=True)
class Checkpoints:
    """A run's folder of checkpoints, in which the newest two are kept."""

    folder: StoragePath
    phases: Sequence[str]

    def save(self, checkpoint: Checkpoint) -> None:
        path = self.folder / f"{checkpoint.phase}-{checkpoint.step:07d}.safetensors"
        write_tensors(path, checkpoint.tensors, {})
        files = [file for _, _, file in self._list()]
        index = files.index(path)
        # Any later checkpoint was found damaged, or training would have resumed from it.
        for stale in files[:index] + files[index + _CHECKPOINTS_KEPT :]:
            stale.unlink()
        for partial in self.folder.glob(".*.partial"):  # left by a writer that was killed
            if partial.is_file():
                partial.unlink()

    def latest_step(self, phase: str) -> int:
        """Returns the step of the phase's newest checkpoint, without reading the file."""
        return max((step for n, step, _ in self._list() if self.phases[n] == phase), default=0)

    def latest(self, phase: str) -> Checkpoint | None:
        """Returns the phase's newest checkpoint that can be read."""
        for index, step, file in self._list():
            if self.phases[index] == phase:
                try:
                    return Checkpoint(phase, step, _migrate(read_tensors(file)[0]))
                except Unreachable:
                    raise
                except StoryrayError as error:
                    log.warning(f"{error} Going back to the checkpoint before it.")
        return None

    def _list(self) -> list[tuple[int, int, StoragePath]]:
        """Returns each checkpoint's phase index, step and file, newest first."""
        name = re.compile(rf"({'|'.join(self.phases)})-(\d+)\.safetensors")
        matches = ((name.fullmatch(file.name), file) for file in self.folder.glob("*"))
        found = ((self.phases.index(m[1]), int(m[2]), file) for m, file in matches if m)
        return sorted(found, reverse=True)


def _migrate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames the best model's tensors, which each system of format 1 named in its own way."""
    old = re.compile("^(" + "|".join(map(re.escape, _FORMAT_1_PREFIXES)) + ")")
    return {old.sub(lambda m: _FORMAT_1_PREFIXES[m[0]], name): t for name, t in tensors.items()}
