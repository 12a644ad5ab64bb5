"""The interface between the training loop and a phase of either system."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, Protocol

from torch import Tensor

from storyray.training.best_model import BestModelTracker
from storyray.training.meter import Meter

Split = Literal["validation", "test"]


class Stateful(Protocol):
    """Anything that a checkpoint can save and restore."""

    def state_dict(self) -> Mapping[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor], /) -> Any: ...


class Phase(ABC):
    """One part of a run's training, such as MLE pre-training or DDPG. `TrainLoop` runs it."""

    steps: int
    validate_every: int
    meter: Meter
    state: Mapping[str, Stateful]
    """Everything that changes from step to step. A checkpoint stores each part under its name."""
    best: BestModelTracker | None = None
    """Chooses the model to save. A phase that has none saves its last model."""

    @abstractmethod
    def step(self, index: int) -> None:
        """Takes one training step, and adds its metrics to `meter`."""

    @abstractmethod
    def evaluate(self, split: Split) -> dict[str, float]:
        """Measures the model on held-out stories, with no effect on training."""

    @abstractmethod
    def sample(self) -> str:
        """Returns one line of the model's output, for the progress display."""

    @abstractmethod
    def save(self) -> None:
        """Writes the model into the run folder."""

    def train_metrics(self, steps: int) -> dict[str, float]:
        """Returns the mean metrics of the `steps` since the last call."""
        return self.meter.read(steps)
