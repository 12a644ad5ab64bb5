"""What the training loop needs from a phase, and what a phase is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from storyray.config.endings import EndingSettings
from storyray.data.preparation import HeldOut, Splits
from storyray.models.hardware import Hardware
from storyray.models.policy import Policy
from storyray.runs.networks import Networks
from storyray.training.course import Stateful
from storyray.training.meter import Meter
from storyray.training.team import Team


@dataclass(frozen=True)
class Workbench:
    """What every phase works with."""

    settings: EndingSettings
    splits: Splits
    team: Team
    hardware: Hardware
    meter: Meter


class Phase(Protocol):
    steps: int
    policy: Policy

    @property
    def state(self) -> Mapping[str, Stateful]:
        """All that changes from step to step: what a checkpoint holds."""

    def step(self, index: int) -> None:
        """Trains, and tells the meter how it went."""

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        """Changes nothing, so how often it is called has no effect on the weights."""

    def save(self, networks: Networks) -> None: ...
