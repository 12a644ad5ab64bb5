"""`storyray bench credit`: compares the ways of assigning credit, on equal time."""

import itertools
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from storyray.bench.context import bench_context, without_own_rewards
from storyray.bench.timing import report
from storyray.config.loading import parse_override, replace
from storyray.endings.run import EndingRun
from storyray.endings.training.adversarial import PolicyGradientTrainer
from storyray.endings.training.base import TrainContext
from storyray.endings.training.rollout_queue import RolloutQueue, WeightPublisher
from storyray.endings.training.rollout_workers import LocalRolloutWorkers, ScorerSpec
from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware, using_threads
from storyray.models.weights import trainable
from storyray.rewards.functions import RewardFunctions

CREDITS = ("token", "stride", "group")
_WARM_UP = 2  # batches, which also start a running-mean baseline


def bench_credit(
    run: str | Path,
    overrides: Iterable[str] = (),
    *,
    seconds: float = 30,
    seeds: int = 3,
    batches: int = 16,
    threads: int | None = None,
) -> dict[str, Any]:
    """Trains the run's MLE generator with each kind of credit, against a fixed discriminator.

    It reports the variance of REINFORCE's gradient over `batches`, alone and times a batch's
    seconds, and the reward on the test stories after `seconds` of training on validation stories.
    """
    opened = EndingRun.open(run)
    if "discriminator" not in opened.results:
        raise StoryrayError(f"{opened.path} has not finished its discriminator phase.")
    settings = replace(without_own_rewards(opened.settings), dict(map(parse_override, overrides)))
    RewardFunctions(settings.own_rewards).smoke_test()

    def trial(credit: str, seed: int, **options: float) -> "_Trial":
        changes = {"seed": seed, "adversarial": {"credit": credit, **options}}
        return _Trial(bench_context(opened, replace(settings, changes), on_test=False))

    with using_threads(threads):
        metrics: dict[str, Any] = {"reward_before": trial("group", 0).reward()}
        for credit in CREDITS:
            reinforce = trial(credit, 0, teacher_forcing=0, kl=0, reward_scale=1, normalize=False)
            metrics[credit] = reinforce.variance(batches)
            if trained := [trial(credit, seed).train(seconds) for seed in range(seeds)]:
                steps, rewards = zip(*trained, strict=True)
                metrics[credit] |= {
                    "steps": statistics.fmean(steps),
                    "reward": statistics.fmean(rewards),
                    "reward_min": min(rewards),
                    "reward_max": max(rewards),
                }
        return metrics | report(Hardware.detect(precision=settings.precision), {})


class _Trial:
    """Updates the generator as training does, in one process."""

    def __init__(self, ctx: TrainContext) -> None:
        self._ctx = ctx
        self._policy, network = ctx.store.load_policy("mle"), ctx.store.load_discriminator("mle")
        spec = ScorerSpec(network, ctx.settings.rewards, ctx.tokenizer)
        workers = LocalRolloutWorkers(self._policy, spec, ctx.hardware)
        self._trainer = PolicyGradientTrainer(ctx, self._policy)
        self._generator, scorer = (WeightPublisher(n, workers) for n in (self._policy, network))
        schedule = map(self._trainer.schedule, itertools.count())
        self._queue = RolloutQueue(ctx, schedule, workers, self._generator, scorer)

    def variance(self, batches: int) -> dict[str, float]:
        """Measures the gradient's total variance. Every credit estimates the same gradient."""
        for _ in range(_WARM_UP):
            self._gradient()
        total, squares, start = torch.zeros(()), 0.0, time.perf_counter()
        for _ in range(batches):
            gradient = self._gradient()
            total, squares = total + gradient, squares + float(gradient.square().sum())
        seconds = (time.perf_counter() - start) / batches
        variance = (squares - float(total.square().sum()) / batches) / (batches - 1)
        return {"seconds": seconds, "variance": variance, "variance_x_seconds": variance * seconds}

    def train(self, seconds: float) -> tuple[int, float]:
        """Trains for the whole number of updates nearest to `seconds`. Returns it, and `reward`."""
        start, generator = time.perf_counter(), self._generator
        while (time.perf_counter() - start) * (1 + 0.5 / max(generator.version, 1)) < seconds:
            self._trainer.update(*self._queue.get())
            generator.version += 1
        return generator.version, self.reward()

    def reward(self) -> float:
        batches = self._queue.sample_held_out(self._ctx.splits.test, scored=True)
        firsts = [scored.rewards[:, 0] for _, scored in batches if scored.rewards is not None]
        return float(torch.cat(firsts).mean())

    def _gradient(self) -> Tensor:
        batch, experience = self._queue.get()
        advantages = self._trainer.advantages(batch, experience)
        inputs = self._trainer.inputs(batch, experience, advantages)
        loss = self._trainer.objective(inputs, self._ctx.settings.adversarial).value / len(
            advantages
        )
        parts = torch.autograd.grad(loss, list(trainable(self._policy).values()), allow_unused=True)
        return torch.cat([part.flatten() for part in parts if part is not None]).cpu()
