"""Keeps the crew as far ahead of the trainer as `max_lag` allows."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from storyray.config.endings import EndingSettings
from storyray.models.weights import flatten_weights
from storyray.training.batches import Batch
from storyray.training.crew import Crew, Experience, Order, Weights
from storyray.training.meter import Meter


@dataclass(frozen=True)
class Job:
    batch: Batch
    due: int = 0
    """The generator's version when the trainer will learn from it."""
    scored: bool = False
    rollouts: int = 0


class Published:
    """A network whose weights go to the crew when an order first needs them."""

    def __init__(self, network: nn.Module, crew: Crew, version: int = 0) -> None:
        self._network, self._crew = network, crew
        self.version = version
        self._weights: Weights | None = None

    def weights(self) -> Weights:
        if self._weights is None or self._weights.version != self.version:
            self._weights = self._crew.publish(flatten_weights(self._network), self.version)
        return self._weights


class Feed:
    """Orders `jobs` from the crew and hands the results over in the same order.

    What is ordered when depends on the step alone, never on who finishes first.
    """

    def __init__(
        self,
        jobs: Iterable[Job],
        crew: Crew,
        generator: Published,
        discriminator: Published | None,
        settings: EndingSettings,
        meter: Meter,
    ) -> None:
        self._jobs = iter(jobs)
        self._next = next(self._jobs, None)
        self._crew, self._generator, self._discriminator = crew, generator, discriminator
        self._settings, self._meter = settings, meter
        self._ordered: deque[tuple[Batch, Callable[[], Experience]]] = deque()

    def take(self, ahead_to: int | None = None) -> tuple[Batch, Experience]:
        """The next job's result. Before waiting, orders every job that is due by `ahead_to`."""
        with self._meter.timing("publishing"):
            while (job := self._next) is not None and (
                not self._ordered or (ahead_to is not None and job.due <= ahead_to)
            ):
                self._ordered.append((job.batch, self.order(job)))
                self._next = next(self._jobs, None)
        batch, result = self._ordered.popleft()
        with self._meter.timing("waiting"):
            experience = result()
        self._meter.spend("sampling", experience.sampler_seconds)
        self._meter.spend("scoring", experience.scorer_seconds)
        return batch, experience

    def order(self, job: Job) -> Callable[[], Experience]:
        """Starts a job now, with the weights of this moment."""
        return self._crew.submit(
            Order(
                job.batch.contexts,
                job.batch.keys,
                self._settings.data.ending_length,
                self._settings.adversarial.temperature,
                self._generator.weights(),
                job.rollouts,
                self._discriminator.weights() if job.scored and self._discriminator else None,
                self._settings.adversarial.fork_every,
            )
        )
