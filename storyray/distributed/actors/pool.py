"""The sampler and scorer actors, and the `RolloutWorkers` that call them."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import torch
from torch import Tensor

from storyray.distributed import compat
from storyray.distributed.actors.stalls import restarting_if_stalled
from storyray.distributed.cluster.placement import Plan, RoleResources
from storyray.endings.training.rollout_workers import (
    Experience,
    RolloutRequest,
    SamplerWorker,
    ScorerSpec,
    ScorerWorker,
    Weights,
)
from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.models.policy import Policy


def _set_up_hardware(role: RoleResources, precision: str) -> Hardware:
    torch.set_num_threads(role.threads)  # Ray's CPUs are only bookkeeping
    return Hardware.detect("cuda" if role.gpus else "cpu", precision)


class SamplerActor(SamplerWorker):
    def __init__(self, networks: Sequence[Any], role: RoleResources, precision: str) -> None:
        super().__init__(ray.get(networks[0]), _set_up_hardware(role, precision))

    def sample_endings(self, request: RolloutRequest) -> Experience:
        return self.sample(request).experience


class ScorerActor(ScorerWorker):
    def __init__(self, networks: Sequence[Any], role: RoleResources, precision: str) -> None:
        super().__init__(ray.get(networks[1]), _set_up_hardware(role, precision))


@dataclass(frozen=True)
class Actors:
    """Handles to a run's sampler and scorer actors."""

    samplers: Sequence[Any]
    scorers: Sequence[Any]
    networks: Sequence[Any]
    """References to the initial networks. They are held here because a restart needs them."""

    @classmethod
    def start(
        cls, policy: Policy, spec: ScorerSpec, plan: Plan, precision: str, wait: float
    ) -> "Actors":
        """Starts the actors and waits for them. They die with the calling process."""
        networks = [ray.put(network) for network in (policy, spec)]
        actors = cls(
            _start(SamplerActor, networks, plan.samplers, precision),
            _start(ScorerActor, networks, plan.scorers, precision),
            networks,
        )
        ready = [compat.when_ready(actor) for actor in (*actors.samplers, *actors.scorers)]
        try:
            ray.get(ready, timeout=wait)
        except ray.exceptions.GetTimeoutError:
            raise StoryrayError(
                f"The samplers and scorers were not placed within {wait:g} seconds ({plan}). Ask "
                "for less, free the cluster, or raise resources.wait_seconds."
            ) from None
        return actors

    def stop(self) -> None:
        for actor in (*self.samplers, *self.scorers):
            ray.kill(actor)

    def shard(self, rank: int, trainers: int) -> "Actors":
        """Returns one trainer's actors. With fewer actors than trainers, trainers share them."""
        samplers, scorers = (a[rank % len(a) :: trainers] for a in (self.samplers, self.scorers))
        return Actors(samplers, scorers, self.networks)


def _start(cls: type, networks: Sequence[Any], role: RoleResources, precision: str) -> list[Any]:
    remote: Any = ray.remote(
        num_cpus=role.cpus,
        num_gpus=role.gpus,
        resources=role.custom,
        # Requests carry their weights, so a call can be repeated on a restarted actor.
        max_restarts=-1,
        max_task_retries=3,
        # Otherwise they would be put in their trainer's placement group, which has no room.
        scheduling_strategy="DEFAULT",
    )(cls)
    return [remote.remote(networks, role, precision) for _ in range(role.count)]


class RayRolloutWorkers:
    """Splits each request among the samplers, and chains each part to a scorer by reference.

    Rollouts go straight from a sampler to a scorer, and a trainer gets only endings and rewards.
    """

    def __init__(self, actors: Actors, stall_seconds: float) -> None:
        self.actors, self._stall_seconds = actors, stall_seconds
        self._samplers = itertools.cycle(actors.samplers)
        self._scorers = itertools.cycle(actors.scorers)

    def publish(self, weights: Tensor, version: int) -> Weights:
        # One NumPy buffer is shared with no copy on a node, and ten times faster than a state dict.
        return Weights(version, partial(_fetch, ray.put(weights.numpy())))

    def submit(self, request: RolloutRequest) -> Callable[[], Experience]:
        count = min(len(self.actors.samplers), len(request.rng_keys))
        results = []
        for contexts, rng_keys in zip(
            request.contexts.tensor_split(count), request.rng_keys.tensor_split(count), strict=True
        ):
            # A slice would be pickled with the whole of the tensor that it views.
            part = replace(request, contexts=contexts.clone(), rng_keys=rng_keys.clone())
            sampler = next(self._samplers)
            if request.discriminator:
                results.append(next(self._scorers).score.remote(part, sampler.sample.remote(part)))
            else:
                results.append(sampler.sample_endings.remote(part))
        return partial(self._gather, results)

    def _gather(self, results: list[Any]) -> Experience:
        actors = [*self.actors.samplers, *self.actors.scorers]
        try:
            with restarting_if_stalled(actors, self._stall_seconds, "samplers and scorers"):
                return Experience.concat(ray.get(results))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, StoryrayError):  # as it was raised, without Ray's traceback
                raise error.cause from None
            raise


def _fetch(reference: Any) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # the buffer is read-only, and is only read
        return torch.from_numpy(ray.get(reference))
