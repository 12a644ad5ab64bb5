"""`storyray bench scaling`: measures Ray's overhead, and the gain from more rollout workers."""

import statistics
from dataclasses import replace as copy_with
from functools import partial
from pathlib import Path
from typing import Any

from storyray.bench.context import bench_context, without_own_rewards
from storyray.bench.rollouts import CONTEXTS, LENGTH, ROLLOUTS
from storyray.bench.timing import ratio, report, seconds_of, time_in_turn
from storyray.config.loading import replace
from storyray.distributed.actors.pool import Actors, RayRolloutWorkers
from storyray.distributed.session import connect
from storyray.distributed.train.launch import TrainWorker, launch
from storyray.endings.run import EndingRun
from storyray.endings.training import rollout_workers
from storyray.endings.training.adversarial import AdversarialPhase
from storyray.endings.training.base import TrainContext
from storyray.endings.training.rollout_workers import RolloutRequest, RolloutWorkers, ScorerSpec
from storyray.endings.training.validation import Validator
from storyray.models.discriminators.base import Discriminator
from storyray.models.hardware import Hardware
from storyray.models.policy import Policy
from storyray.models.randomness import example_keys
from storyray.models.weights import flatten_weights
from storyray.systems.recipes import load_settings


def bench_scaling(run: str | Path, repeats: int = 8) -> dict[str, Any]:
    """Times a synchronous step with and without Ray, and two reward pipelines against one.

    The step is the run's own, on the `cpu` recipe's roles. The one process has every core, and no
    Ray beside it: it takes half of its steps before Ray starts and the rest after it stops.
    """
    opened = EndingRun.open(run)
    changes = {"resources": load_settings("cpu").resources.model_dump(), "adversarial.max_lag": 0}
    changes["adversarial.steps"] = repeats + 1
    settings = replace(without_own_rewards(opened.settings), changes)
    hardware = Hardware.detect(precision=settings.precision)
    workers = rollout_workers.LocalRolloutWorkers(*_worker_arguments(opened), hardware)
    local = _Steps(opened, bench_context(opened, settings), workers)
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
        **report(hardware, seconds),
    }


def _networks(run: EndingRun) -> tuple[Policy, Discriminator]:
    stage = run.models.choose_stage()
    return run.models.load_policy(stage), run.models.load_discriminator(stage)


def _worker_arguments(run: EndingRun) -> tuple[Policy, ScorerSpec]:
    policy, discriminator = _networks(run)
    rewards = without_own_rewards(run.settings).rewards
    return policy, ScorerSpec(discriminator, rewards, run.tokenizer)


class _Steps:
    """Times adversarial steps that use the given rollout workers."""

    def __init__(self, run: EndingRun, ctx: TrainContext, workers: RolloutWorkers) -> None:
        self._ctx = ctx
        validator = Validator(ctx, run.space, run.metric_version)
        self._phase = AdversarialPhase(ctx, *_networks(run), workers, validator, start=0)

    def time(self, steps: range) -> list[float]:
        hardware = self._ctx.hardware
        return [seconds_of(partial(self._phase.step, index), hardware) for index in steps]

    def mean_reward(self) -> float:
        return self._ctx.meter.read()["reward"]


def _measure_on_ray(run: EndingRun, repeats: int, worker: TrainWorker) -> None:
    workers = worker.start_workers(*_worker_arguments(run))
    steps = _Steps(run, bench_context(run, worker.settings, worker.dist.device), workers)
    seconds = {"step_through_ray": steps.time(range(repeats + 1))[1:]}
    workers.actors.stop()
    seconds |= _time_pipelines(run, repeats, worker)
    worker.send({"seconds": seconds, "reward": steps.mean_reward()})


def _time_pipelines(run: EndingRun, repeats: int, worker: TrainWorker) -> dict[str, list[float]]:
    """Times pipelines of a sampler and a scorer. Each serves one request at a time, on one core."""
    networks, settings = _networks(run), worker.settings
    samplers, scorers = (
        copy_with(role, count=2, cpus=0, gpus=role.gpus * role.count / 2, threads=1)
        for role in (worker.plan.samplers, worker.plan.scorers)
    )
    plan = copy_with(worker.plan, samplers=samplers, scorers=scorers)
    wait_seconds, stall_seconds = settings.resources.wait_seconds, settings.resources.stall_seconds
    actors = Actors.start(*_worker_arguments(run), plan, settings.precision, wait_seconds)
    pipelines = [RayRolloutWorkers(actors.shard(index, 2), stall_seconds) for index in range(2)]
    generator, discriminator = (pipelines[0].publish(flatten_weights(n), 0) for n in networks)
    contexts = run.models.load_contexts().repeat(CONTEXTS, 1)[:CONTEXTS]
    rng_keys = example_keys(CONTEXTS, "bench")
    request = RolloutRequest(contexts, rng_keys, LENGTH, 1.0, generator, ROLLOUTS, discriminator)

    def submit(count: int, turn: int) -> None:
        for wait in [pipeline.submit(request) for pipeline in pipelines[:count]]:
            wait()

    sides = {"one_pipeline": partial(submit, 1), "two_pipelines": partial(submit, 2)}
    return time_in_turn(sides, repeats, Hardware.detect(worker.dist.device))
