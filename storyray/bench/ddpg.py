"""DDPG on RLlib against Stable-Baselines3's, as the `narrative` recipe sets it up, on Pendulum."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from storyray.config.loading import load_settings
from storyray.config.narrative import DdpgSettings, NarrativeSettings
from storyray.distributed.narrative import running
from storyray.distributed.session import connect
from storyray.errors import StoryrayError
from storyray.models.ddpg import AgentShape, Critic
from storyray.models.hardware import using_threads
from storyray.training.ddpg.episodes import collect_episodes, noise_at

log = logging.getLogger(__name__)

TASK = "Pendulum-v1"

_EPISODE_STEPS, _TRIALS = 200, 100


def bench_ddpg(rounds: int = 4, overrides: tuple[str, ...] = ()) -> dict[str, Any]:
    """The two sides take a round each in turn. Starting Ray and building either is not timed."""
    settings = load_settings("narrative", overrides)
    assert isinstance(settings, NarrativeSettings)
    ddpg, make_envs = settings.ddpg, partial(gymnasium.make_vec, TASK, vectorization_mode="sync")
    baseline, steps = _baseline(ddpg, settings.seed), ddpg.episodes * _EPISODE_STEPS
    seconds, updates = {"storyray": 0.0, "baseline": 0.0}, 0
    with using_threads(settings.resources.threads), connect(), running(settings, make_envs) as ours:
        for round_ in range(rounds):
            start = time.perf_counter()
            updates += int(ours.train_round()["updates"])
            middle = time.perf_counter()
            baseline.action_noise = _noise(noise_at(ddpg, round_), ddpg.episodes)
            baseline.learn(steps, reset_num_timesteps=not round_)
            seconds["storyray"] += middle - start
            seconds["baseline"] += time.perf_counter() - middle
            log.info(f"Round {round_ + 1} of {rounds}.")
        actor = ours.trainer.target.actor

    def score(act: Callable[[Tensor], Tensor]) -> float:
        return collect_episodes(make_envs(_TRIALS), act, range(_TRIALS), noise=0).means["return"]

    return {
        "speedup": seconds["baseline"] / seconds["storyray"],
        "steps_per_second": {side: rounds * steps / took for side, took in seconds.items()},
        "return": {"storyray": score(actor), "baseline": score(baseline.actor_target)},
        "steps": {"storyray": rounds * steps, "baseline": baseline.num_timesteps},
        "updates": {"storyray": updates, "baseline": baseline._n_updates},
        "threads": settings.resources.threads,
        "runners": settings.resources.runners,
    }


def _baseline(settings: DdpgSettings, seed: int) -> Any:
    """With our networks, learning rates, batch, buffer, environments and updates for each step."""
    try:
        from stable_baselines3 import DDPG
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.td3.policies import TD3Policy
    except ImportError:
        raise StoryrayError(
            "`bench ddpg` needs the `bench` extra. In the clone, run: pip install '.[bench]'"
        ) from None

    class Policy(TD3Policy):
        def make_critic(self, features_extractor: Any = None) -> Any:
            return _TwoTowers(AgentShape(3, 1, settings.hidden))

    class Baseline(DDPG):
        def _update_learning_rate(self, optimizers: Any) -> None:
            rates = settings.actor_learning_rate, settings.critic_learning_rate
            for optimizer, rate in zip(optimizers, rates, strict=True):
                optimizer.param_groups[0]["lr"] = rate

    baseline = Baseline(
        Policy,
        make_vec_env(partial(gymnasium.make, TASK), settings.episodes, seed),
        buffer_size=settings.replay,
        learning_starts=0,
        batch_size=settings.batch_size,
        tau=settings.tau,
        gamma=settings.discount,
        train_freq=_EPISODE_STEPS,
        gradient_steps=math.ceil(settings.episodes * _EPISODE_STEPS * settings.updates_per_step),
        policy_kwargs={"net_arch": [settings.hidden] * 2},
        seed=seed,
        device="cpu",
    )
    baseline.target_policy_noise, baseline.target_noise_clip = settings.target_noise, math.inf
    return baseline


def _noise(size: float, envs: int) -> Any:
    from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise

    return VectorizedActionNoise(NormalActionNoise(np.zeros(1), np.full(1, size)), envs)


class _TwoTowers(nn.Module):
    """Our critic, with the methods that the baseline calls."""

    def __init__(self, shape: AgentShape) -> None:
        super().__init__()
        self.critic = Critic(shape)

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor]:
        return (self.critic(states, actions)[:, None],)

    def q1_forward(self, states: Tensor, actions: Tensor) -> Tensor:
        with torch.no_grad():  # as in our own actor's loss
            situation = self.critic.state_features(states)
        return self.critic.q_values(situation, actions)[:, None]

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)
