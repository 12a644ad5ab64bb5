"""Checkpoints: one file each, holding all that a phase needs to go on exactly as it would have.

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

_KEPT = 2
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
    """Steps of the phase that are done."""
    tensors: Mapping[str, Tensor]


@dataclass(frozen=True)
class Checkpoints:
    folder: StoragePath
    phases: Sequence[str]

    def save(self, checkpoint: Checkpoint) -> None:
        path = self.folder / f"{checkpoint.phase}-{checkpoint.step:07d}.safetensors"
        write_tensors(path, checkpoint.tensors, {})
        files = [file for _, _, file in self._listed()]
        place = files.index(path)
        # Any that are further on were found damaged, or training would not be here.
        for stale in files[:place] + files[place + _KEPT :]:
            stale.unlink()
        for torn in self.folder.glob(".*.partial"):  # left by a writer that was killed
            if torn.is_file():
                torn.unlink()

    def latest_step(self, phase: str) -> int:
        """The step of the phase's newest checkpoint, without reading it."""
        return max((step for n, step, _ in self._listed() if self.phases[n] == phase), default=0)

    def latest(self, phase: str) -> Checkpoint | None:
        """The phase's newest checkpoint that can be read."""
        for index, step, file in self._listed():
            if self.phases[index] == phase:
                try:
                    return Checkpoint(phase, step, _migrated(read_tensors(file)[0]))
                except Unreachable:
                    raise
                except StoryrayError as error:
                    log.warning(f"{error} Going back to the checkpoint before it.")
        return None

    def _listed(self) -> list[tuple[int, int, StoragePath]]:
        """Newest first."""
        name = re.compile(rf"({'|'.join(self.phases)})-(\d+)\.safetensors")
        matches = ((name.fullmatch(file.name), file) for file in self.folder.glob("*"))
        found = ((self.phases.index(m[1]), int(m[2]), file) for m, file in matches if m)
        return sorted(found, reverse=True)


def _migrated(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames the best model's tensors, which each system of format 1 named in its own way."""
    old = re.compile("^(" + "|".join(map(re.escape, _FORMAT_1_PREFIXES)) + ")")
    return {old.sub(lambda m: _FORMAT_1_PREFIXES[m[0]], name): t for name, t in tensors.items()}
