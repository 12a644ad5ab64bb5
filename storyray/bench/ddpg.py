"""Times our DDPG against Stable-Baselines3's on Pendulum, with the `narrative` settings."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from storyray.distributed.ddpg.narrative import running_ddpg
from storyray.distributed.session import connect
from storyray.errors import StoryrayError
from storyray.models.hardware import using_threads
from storyray.narrative.ddpg.episodes import collect_episodes, noise_at
from storyray.narrative.ddpg.networks import Actor, AgentShape, Critic
from storyray.narrative.settings import DdpgSettings, NarrativeSettings
from storyray.systems.recipes import load_settings

log = logging.getLogger(__name__)

TASK = "Pendulum-v1"

_EPISODE_STEPS, _EVAL_EPISODES = 200, 100


def bench_ddpg(rounds: int = 4, overrides: tuple[str, ...] = ()) -> dict[str, Any]:
    """Trains both for `rounds`, alternately. Starting Ray and building the agents is not timed."""
    settings = load_settings("narrative", overrides)
    assert isinstance(settings, NarrativeSettings)
    ddpg, make_envs = settings.ddpg, partial(gymnasium.make_vec, TASK, vectorization_mode="sync")
    baseline, steps = _baseline(ddpg, settings.seed), ddpg.episodes * _EPISODE_STEPS
    seconds, updates = {"storyray": 0.0, "baseline": 0.0}, 0
    with (
        using_threads(settings.resources.threads),
        connect(),
        running_ddpg(settings, make_envs) as ours,
    ):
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
        envs = make_envs(_EVAL_EPISODES)
        return collect_episodes(envs, act, range(_EVAL_EPISODES), noise=0).means["return"]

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
    """Stable-Baselines3's DDPG with our actor, our critic and our hyperparameters."""
    try:
        from stable_baselines3 import DDPG
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.td3.policies import TD3Policy
    except ImportError:
        raise StoryrayError(
            "`bench ddpg` needs the `bench` extra. In the clone, run: pip install '.[bench]'"
        ) from None

    shape = AgentShape(state=3, action=1, hidden=settings.hidden)

    class Policy(TD3Policy):
        def make_actor(self, features_extractor: Any = None) -> Any:
            return _BaselineActor(shape)

        def make_critic(self, features_extractor: Any = None) -> Any:
            return _BaselineCritic(shape)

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
        seed=seed,
        device="cpu",
    )
    baseline.target_policy_noise, baseline.target_noise_clip = settings.target_noise, math.inf
    return baseline


def _noise(size: float, envs: int) -> Any:
    from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise

    return VectorizedActionNoise(NormalActionNoise(np.zeros(1), np.full(1, size)), envs)


class _BaselineActor(Actor):
    """Our actor, with the method that Stable-Baselines3 calls."""

    set_training_mode = Actor.train


class _BaselineCritic(Critic):
    """Our critic, with the methods and output shapes that Stable-Baselines3 expects."""

    set_training_mode = Critic.train

    def forward(self, states: Tensor, actions: Tensor) -> Any:
        return (super().forward(states, actions)[:, None],)

    def q1_forward(self, states: Tensor, actions: Tensor) -> Tensor:
        with torch.no_grad():  # as in our own actor's loss
            features = self.state_features(states)
        return self.q_values(features, actions)[:, None]
