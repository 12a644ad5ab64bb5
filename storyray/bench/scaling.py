"""`storyray bench scaling`."""

import statistics
from collections.abc import Callable
from dataclasses import replace as copy_with
from functools import partial
from pathlib import Path
from typing import Any

from storyray.bench.rollouts import CONTEXTS, LENGTH, ROLLOUTS
from storyray.bench.stories import held_out_as_splits, without_own_rewards
from storyray.bench.timing import conditions, ratio, seconds_of, spreads, time_in_turn
from storyray.config.loading import replace
from storyray.distributed.actors.pool import Actors, RayRolloutWorkers
from storyray.distributed.session import connect
from storyray.distributed.train.launch import TrainWorker, launch
from storyray.endings.run import EndingRun
from storyray.endings.settings import EndingSettings
from storyray.endings.training.adversarial import AdversarialPhase
from storyray.endings.training.rollout_workers import (
    LocalRolloutWorkers,
    RolloutRequest,
    RolloutWorkers,
    ScorerSpec,
)
from storyray.endings.training.trainer import train_context
from storyray.endings.training.validation import GreedyValidator
from storyray.models.discriminators.base import Discriminator
from storyray.models.hardware import Hardware
from storyray.models.policy import Policy
from storyray.models.randomness import example_keys
from storyray.models.weights import flatten_weights
from storyray.systems.recipes import load_settings
from storyray.training.data_parallel import DistContext


def bench_scaling(run: str | Path, repeats: int = 8) -> dict[str, Any]:
    """What Ray adds to a synchronous step, and what a second reward pipeline gives.

    The step is the run's own, on the `cpu` recipe's roles. The one process has every core, and no
    Ray beside it: it takes half of its steps before Ray starts and the rest after it stops.
    """
    opened = EndingRun.open(run)
    changes = {"resources": load_settings("cpu").resources.model_dump(), "adversarial.max_lag": 0}
    settings = replace(
        without_own_rewards(opened.settings), changes | {"adversarial.steps": repeats + 1}
    )
    hardware = Hardware.detect(precision=settings.precision)
    local = _Steps(opened, settings, hardware, LocalRolloutWorkers(*_cast(opened), hardware))
    seconds = {"step_in_one_process": local.time(range(repeats // 2 + 1))[1:]}
    remote: dict[str, Any] = {}
    with connect():
        launch(partial(_measure_on_ray, opened, repeats), settings, remote.update)
    seconds["step_in_one_process"] += local.time(range(repeats // 2 + 1, repeats + 1))
    seconds |= remote["seconds"]
    return {
        "ray_overhead": ratio(seconds, "step_through_ray", "step_in_one_process"),
        "pipeline_speedup": 2 * ratio(seconds, "one_pipeline", "two_pipelines"),
        "endings_per_second": {
            "one_pipeline": CONTEXTS / statistics.median(seconds["one_pipeline"]),
            "two_pipelines": 2 * CONTEXTS / statistics.median(seconds["two_pipelines"]),
        },
        # Both sides start from the same weights and see the same batches, so these should agree.
        "mean_reward": {"through_ray": remote["reward"], "in_one_process": local.mean_reward()},
        **conditions(hardware),
        **spreads(seconds),
    }


def _networks(run: EndingRun) -> tuple[Policy, Discriminator]:
    stage = run.models.choose_stage()
    return run.models.load_policy(stage), run.models.load_discriminator(stage)


def _cast(run: EndingRun) -> tuple[Policy, ScorerSpec]:
    policy, discriminator = _networks(run)
    return policy, ScorerSpec(
        discriminator, without_own_rewards(run.settings).rewards, run.tokenizer
    )


class _Steps:
    def __init__(
        self, run: EndingRun, settings: EndingSettings, hardware: Hardware, workers: RolloutWorkers
    ) -> None:
        self._ctx = ctx = train_context(
            run, settings, held_out_as_splits(run), DistContext(hardware.device)
        )
        validator = GreedyValidator(ctx, run.space, run.metric_version)
        self._phase = AdversarialPhase(ctx, *_networks(run), workers, validator, start=0)

    def time(self, steps: range) -> list[float]:
        hardware = self._ctx.hardware
        return [seconds_of(partial(self._phase.step, index), hardware) for index in steps]

    def mean_reward(self) -> float:
        return self._ctx.meter.read()["reward"]


def _measure_on_ray(run: EndingRun, repeats: int, worker: TrainWorker) -> None:
    hardware = Hardware.detect(worker.dist.device, worker.settings.precision)
    workers = worker.start_workers(*_cast(run))
    steps = _Steps(run, worker.settings, hardware, workers)
    seconds = {"step_through_ray": steps.time(range(repeats + 1))[1:]}
    workers.actors.stop()
    seconds |= _time_pipelines(run, repeats, worker, hardware)
    worker.send({"seconds": seconds, "reward": steps.mean_reward()})


def _time_pipelines(
    run: EndingRun, repeats: int, worker: TrainWorker, hardware: Hardware
) -> dict[str, list[float]]:
    """A pipeline is a sampler and a scorer with one order between them, so it uses one core."""
    networks, settings = _networks(run), worker.settings
    samplers, scorers = (
        copy_with(share, count=2, cpus=0, gpus=share.gpus * share.count / 2, threads=1)
        for share in (worker.plan.samplers, worker.plan.scorers)
    )
    plan = copy_with(worker.plan, samplers=samplers, scorers=scorers)
    actors = Actors.start(*_cast(run), plan, settings.precision, settings.resources.wait_seconds)
    crews = [
        RayRolloutWorkers(actors.shard(index, 2), settings.resources.stall_seconds)
        for index in range(2)
    ]
    generator, discriminator = (crews[0].publish(flatten_weights(each), 0) for each in networks)
    contexts, rng_keys = (
        run.models.load_contexts().repeat(CONTEXTS, 1)[:CONTEXTS],
        example_keys(CONTEXTS, "bench"),
    )
    request = RolloutRequest(contexts, rng_keys, LENGTH, 1.0, generator, ROLLOUTS, discriminator)

    def using(count: int) -> Callable[[int], object]:
        return lambda turn: [
            result() for result in [workers.submit(request) for workers in crews[:count]]
        ]

    return time_in_turn({"one_pipeline": using(1), "two_pipelines": using(2)}, repeats, hardware)
