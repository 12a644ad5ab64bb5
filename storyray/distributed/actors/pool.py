"""Sampler and scorer actors, and the crew through which a trainer uses them."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import torch
from torch import Tensor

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


def _settle(share: RoleResources, precision: str) -> Hardware:
    torch.set_num_threads(share.threads)  # Ray's CPUs are only bookkeeping
    return Hardware.detect("cuda" if share.gpus else "cpu", precision)


class SamplerActor(SamplerWorker):
    def __init__(self, networks: Sequence[Any], share: RoleResources, precision: str) -> None:
        super().__init__(ray.get(networks[0]), _settle(share, precision))

    def write(self, request: RolloutRequest) -> Experience:
        return self.sample(request).experience


class ScorerActor(ScorerWorker):
    def __init__(self, networks: Sequence[Any], share: RoleResources, precision: str) -> None:
        super().__init__(ray.get(networks[1]), _settle(share, precision))


@dataclass(frozen=True)
class Actors:
    samplers: Sequence[Any]
    scorers: Sequence[Any]
    networks: Sequence[Any]
    """What they were built from. Ray would free these, and a restarted actor needs them again."""

    @classmethod
    def start(
        cls, policy: Policy, spec: ScorerSpec, plan: Plan, precision: str, wait: float
    ) -> "Actors":
        """They belong to the calling process, and die with it."""
        networks = [ray.put(network) for network in (policy, spec)]
        actors = cls(
            _start(SamplerActor, networks, plan.samplers, precision),
            _start(ScorerActor, networks, plan.scorers, precision),
            networks,
        )
        try:
            ray.get(
                [a.__ray_ready__.remote() for a in (*actors.samplers, *actors.scorers)],
                timeout=wait,
            )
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
        """One trainer's part. With fewer actors than trainers, trainers share them."""
        samplers, scorers = (a[rank % len(a) :: trainers] for a in (self.samplers, self.scorers))
        return Actors(samplers, scorers, self.networks)


def _start(kind: type, networks: Sequence[Any], share: RoleResources, precision: str) -> list[Any]:
    remote: Any = ray.remote(
        num_cpus=share.cpus,
        num_gpus=share.gpus,
        resources=share.custom,
        # Orders carry their weights, so a call can be repeated on a restarted actor.
        max_restarts=-1,
        max_task_retries=3,
        # Otherwise they would be put in their trainer's placement group, which has no room.
        scheduling_strategy="DEFAULT",
    )(kind)
    return [remote.remote(networks, share, precision) for _ in range(share.count)]


class RayRolloutWorkers:
    """Splits each order among the samplers, and chains each part to a scorer by reference.

    So branches go straight from a sampler to a scorer, and a trainer gets only endings and rewards.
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
                results.append(sampler.write.remote(part))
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
