"""A prefetch queue between a trainer and its rollout workers, with bounded staleness."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from storyray.data.corpus import Corpus, HeldOut, Indices
from storyray.endings.training.base import TrainContext
from storyray.endings.training.batches import Batch, story_batch
from storyray.endings.training.rollout_workers import (
    Experience,
    RolloutRequest,
    RolloutWorkers,
    Weights,
)
from storyray.models.randomness import example_keys
from storyray.models.weights import flatten_weights

Samples = Sequence[tuple[Batch, Experience]]

_EVAL_BATCH_SIZE = 256


@dataclass(frozen=True)
class ScheduledBatch:
    """A batch of stories that needs endings, and when the trainer will use them."""

    batch: Batch
    needed_at: int = 0
    """The generator's version when the batch is used. While that is frozen, it is the step."""
    scored: bool = False
    rollouts: int = 0
    beams: int = 0
    """If not 0, endings come from a search of this width, and not from sampling."""
    kept: int = 1
    """Each story fills this many rows of the batch, and gets its best beams in them."""


class WeightPublisher:
    """Sends a network's weights to the workers, once for each `version` that a request needs."""

    def __init__(self, network: nn.Module, workers: RolloutWorkers, version: int = 0) -> None:
        self._network, self._workers = network, workers
        self.version = version
        self._published: Weights | None = None

    def weights(self) -> Weights:
        if self._published is None or self._published.version != self.version:
            self._published = self._workers.publish(flatten_weights(self._network), self.version)
        return self._published


class RolloutQueue:
    """Submits the scheduled batches to the workers, and returns the results in the same order.

    When a batch is submitted depends on the step alone, never on timing, so a run is repeatable.
    """

    def __init__(
        self,
        ctx: TrainContext,
        schedule: Iterable[ScheduledBatch],
        workers: RolloutWorkers,
        generator: WeightPublisher,
        discriminator: WeightPublisher | None,
    ) -> None:
        self._ctx, self._schedule, self._workers = ctx, iter(schedule), workers
        self._generator, self._discriminator = generator, discriminator
        self._next = next(self._schedule, None)
        self._in_flight: deque[tuple[Batch, Callable[[], Experience]]] = deque()

    def get(self, prefetch_to: int = -1) -> tuple[Batch, Experience]:
        """Waits for the next batch, having submitted all that are needed by `prefetch_to`."""
        meter = self._ctx.meter
        with meter.timing("publishing"):
            while self._next and (not self._in_flight or self._next.needed_at <= prefetch_to):
                self._in_flight.append((self._next.batch, self._submit(self._next)))
                self._next = next(self._schedule, None)
        batch, wait = self._in_flight.popleft()
        with meter.timing("waiting"):
            experience = wait()
        meter.add_seconds("sampling", experience.sampler_seconds)
        meter.add_seconds("scoring", experience.scorer_seconds)
        return batch, experience

    def sample_held_out(self, held_out: HeldOut, scored: bool = False) -> Samples:
        """Samples endings for this rank's held-out stories, with the same noise at every call."""
        return self._write(held_out.corpus, np.arange(len(held_out.corpus)), scored, beams=0)

    def search(self, corpus: Corpus, stories: Indices, beams: int, scored: bool = False) -> Samples:
        """Finds the best ending for each of this rank's shard of `stories`, as `generate` does."""
        return self._write(corpus, stories, scored, beams)

    def _write(self, corpus: Corpus, stories: Indices, scored: bool, beams: int) -> Samples:
        ctx, samples = self._ctx, []
        keys = ctx.dist.shard(example_keys(len(stories), "held out"))
        for start in range(0, len(keys), _EVAL_BATCH_SIZE):
            part = slice(start, start + _EVAL_BATCH_SIZE)
            batch = story_batch(corpus, ctx.dist.shard(stories)[part], keys[part], ctx.settings)
            wait = self._submit(ScheduledBatch(batch, scored=scored, beams=beams))
            samples.append((batch, wait()))
        return samples

    def _submit(self, scheduled: ScheduledBatch) -> Callable[[], Experience]:
        settings, scorer = self._ctx.settings, self._discriminator if scheduled.scored else None
        search = settings.decoding.model_copy(update={"beams": scheduled.beams})
        request = RolloutRequest(
            contexts=scheduled.batch.contexts[:: scheduled.kept],
            rng_keys=scheduled.batch.rng_keys[:: scheduled.kept],
            length=settings.data.ending_length,
            temperature=settings.adversarial.temperature,
            generator=self._generator.weights(),
            rollouts=scheduled.rollouts,
            discriminator=scorer.weights() if scorer else None,
            stride=settings.adversarial.effective_stride,
            search=search if scheduled.beams else None,
            kept=scheduled.kept,
        )
        return self._workers.submit(request)


def gather_endings(ctx: TrainContext, samples: Samples, stories: int) -> Tensor:
    """Returns the endings that all ranks wrote for their shards of `stories` stories, in order."""
    nothing = torch.zeros(0, ctx.settings.data.ending_length, dtype=torch.long)
    return ctx.dist.gather(torch.cat([nothing, *(each.endings for _, each in samples)]), stories)
