"""`storyray bench credit`: when rollouts pay."""

import itertools
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from storyray.bench.stories import held_out_as_splits, without_own_rewards
from storyray.bench.timing import conditions
from storyray.config.loading import parse_override, replace
from storyray.data.corpus import Splits
from storyray.endings.run import EndingRun
from storyray.endings.settings import EndingSettings
from storyray.endings.training.adversarial import PolicyGradientTrainer
from storyray.endings.training.rollout_queue import RolloutQueue, WeightPublisher
from storyray.endings.training.rollout_workers import LocalRolloutWorkers, ScorerSpec
from storyray.endings.training.trainer import train_context
from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware, using_threads
from storyray.models.weights import trainable
from storyray.rewards.functions import RewardFunctions
from storyray.training.data_parallel import DistContext

CREDITS = ("token", "stride", "group")
_WARM_UP = 2  # batches, which also give a running mean its start


def bench_credit(
    run: str | Path,
    overrides: Iterable[str] = (),
    *,
    seconds: float = 30,
    seeds: int = 3,
    batches: int = 16,
    threads: int | None = None,
) -> dict[str, Any]:
    """For each way of assigning credit, from the run's MLE models, with the discriminator fixed:

    the variance of REINFORCE's gradient over `batches`, alone and times a batch's seconds; and the
    reward on the test stories after training for `seconds` on the validation stories.
    """
    opened = EndingRun.open(run)
    if "discriminator" not in opened.results:
        raise StoryrayError(f"{opened.path} has not finished its discriminator phase.")
    settings = replace(without_own_rewards(opened.settings), dict(map(parse_override, overrides)))
    RewardFunctions(settings.own_rewards).smoke_test()
    both = held_out_as_splits(opened)
    splits = Splits(both.validation.corpus, both.validation, both.test)
    hardware = Hardware.detect(precision=settings.precision)

    def trial(credit: str, seed: int, **changes: float) -> "_Trial":
        chosen = {"seed": seed, "adversarial": {"credit": credit, **changes}}
        return _Trial(opened, replace(settings, chosen), splits, hardware)

    with using_threads(threads):
        figures: dict[str, Any] = {"reward_before": trial("group", 0).reward()}
        for credit in CREDITS:
            alone = trial(credit, 0, teacher_forcing=0, kl=0, reward_scale=1)
            figures[credit] = alone.variance(batches)
            trained = [trial(credit, seed).train(seconds) for seed in range(seeds)]
            if trained:
                steps, rewards = zip(*trained, strict=True)
                figures[credit] |= {
                    "steps": statistics.fmean(steps),
                    "reward": statistics.fmean(rewards),
                    "reward_min": min(rewards),
                    "reward_max": max(rewards),
                }
        return figures | conditions(hardware)


class _Trial:
    """The generator's updates as training makes them, in one process."""

    def __init__(
        self, run: EndingRun, settings: EndingSettings, splits: Splits, hardware: Hardware
    ) -> None:
        self._ctx = ctx = train_context(run, settings, splits, DistContext(hardware.device))
        self._policy, network = ctx.store.load_policy("mle"), ctx.store.load_discriminator("mle")
        spec = ScorerSpec(network, settings.rewards, ctx.tokenizer)
        workers = LocalRolloutWorkers(self._policy, spec, hardware)
        self._trainer = PolicyGradientTrainer(ctx, self._policy)
        self._generator = WeightPublisher(self._policy, workers)
        schedule = map(self._trainer.schedule, itertools.count())
        self._queue = RolloutQueue(
            ctx, schedule, workers, self._generator, WeightPublisher(network, workers)
        )

    def variance(self, batches: int) -> dict[str, float]:
        """Summed over the parameters. All three estimate one gradient, so these compare."""
        for _ in range(_WARM_UP):
            self._gradient()
        total, squares, start = torch.zeros(()), 0.0, time.perf_counter()
        for _ in range(batches):
            gradient = self._gradient()
            total, squares = total + gradient, squares + float(gradient.square().sum())
        each = (time.perf_counter() - start) / batches
        variance = (squares - float(total.square().sum()) / batches) / (batches - 1)
        return {"seconds": each, "variance": variance, "variance_x_seconds": variance * each}

    def train(self, seconds: float) -> tuple[int, float]:
        """The updates that fit in the time, to the nearest, and the reward after them."""
        start, generator = time.perf_counter(), self._generator
        while (time.perf_counter() - start) * (1 + 0.5 / max(generator.version, 1)) < seconds:
            self._trainer.update(*self._queue.get())
            generator.version += 1
        return generator.version, self.reward()

    def reward(self) -> float:
        written = self._queue.sample_held_out(self._ctx.splits.test, scored=True)
        firsts = [each.rewards[:, 0] for _, each in written if each.rewards is not None]
        return float(torch.cat(firsts).mean())

    def _gradient(self) -> Tensor:
        batch, experience = self._queue.get()
        advantages = self._trainer.advantages(batch, experience)
        loss = self._trainer.loss(batch, experience, advantages).value / len(advantages)
        parts = torch.autograd.grad(loss, list(trainable(self._policy).values()), allow_unused=True)
        return torch.cat([part.flatten() for part in parts if part is not None]).cpu()
