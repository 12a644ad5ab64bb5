"""DDPG's `EnvRunner`."""

from collections.abc import Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

import ray
import torch
from gymnasium.vector import SyncVectorEnv
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list
from ray.rllib.utils.checkpoints import Checkpointable
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from torch import Tensor
from torch.nn.utils import vector_to_parameters

from storyray.distributed.ddpg.recorder import EpisodeRecorder
from storyray.models.randomness import example_keys
from storyray.narrative.ddpg.episodes import Envs, EpisodeBatch, collect_episodes

_EVENTS = [f"on_episode_{when}" for when in ("created", "start", "step", "end")] + ["on_sample_end"]


class DDPGEnvRunner(EnvRunner, Checkpointable):
    """Runs whole episodes side by side: `collect` for training, and `sample` for evaluation."""

    config: Any

    def __init__(self, *, config: Any, env_creator: Any = None, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        if self.worker_index:
            torch.set_num_threads(config.threads)  # Ray does not enforce an actor's CPUs
        self._callbacks = [cls() for cls in force_list(config.callbacks_class)]
        self._has_episode_callbacks = any(map(self._has_callback, _EVENTS))
        self._env_creator, self._envs = env_creator, cache(self._make_envs)
        self._sample_metrics, self._samples = MetricsLogger(), 0
        self.module = config.get_rl_module_spec(spaces=self.get_spaces()).build()

    def collect(self, actor: Tensor, seeds: Sequence[int], noise: float) -> EpisodeBatch:
        """Runs one episode for each seed. A restarted runner gives the same answer as any other."""
        vector_to_parameters(actor, self.module.agent.actor.parameters())
        if not self._has_episode_callbacks:
            return collect_episodes(self._envs(len(seeds)), self._act, seeds, noise)
        batch, episodes = self._record(seeds, noise)
        self._notify("on_sample_end", samples=episodes)
        return batch

    def sample(
        self,
        *,
        num_episodes: int | None = None,
        num_timesteps: int | None = None,
        explore: bool | None = None,
        **kwargs: Any,
    ) -> list[SingleAgentEpisode]:
        """Runs whole episodes, so `num_timesteps` is a minimum. It explores at the final noise."""
        config, episodes = self.config, list[SingleAgentEpisode]()
        if explore is None:
            explore = config.explore and config.in_evaluation
        if num_episodes is None and num_timesteps is None:
            num_episodes = config.episodes
        while len(episodes) < (num_episodes or 0) or sum(map(len, episodes)) < (num_timesteps or 0):
            path = "sample", self.worker_index, self._samples
            seeds = example_keys(num_episodes or 1, config.root_seed, *path).abs().tolist()
            episodes += self._record(seeds, config.final_noise if explore else 0)[1]
            self._samples += 1
        if episodes:
            returns = [episode.get_return() for episode in episodes]
            log_episodes(self._sample_metrics, returns, list(map(len, episodes)))
        self._notify("on_sample_end", samples=episodes)
        return episodes

    def get_metrics(self) -> Any:
        return self.metrics.reduce() | self._sample_metrics.reduce()

    def get_spaces(self) -> dict[str, Any]:
        envs = self._envs(1)
        spaces = envs.single_observation_space, envs.single_action_space
        return dict.fromkeys((INPUT_ENV_SPACES, DEFAULT_MODULE_ID), spaces)

    def assert_healthy(self) -> None:
        assert self.module is not None

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Loads weights, and rewinds `sample`, so that every evaluation has the same seeds."""
        if weights := state.get(COMPONENT_RL_MODULE):
            weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
            self.module.set_state(weights.get(DEFAULT_MODULE_ID, weights))
            self._samples = 0

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"config": self.config}

    def _make_envs(self, count: int) -> Envs:
        context = EnvContext(self.config.env_config, self.worker_index or 0)
        make_envs, make_env = self.config.make_envs, partial(self._env_creator, context)
        envs: Envs = make_envs(count) if make_envs else SyncVectorEnv([make_env] * count)
        self._notify("on_environment_created", env=envs.unwrapped, env_context=context)
        return envs

    def _act(self, states: Tensor) -> Tensor:
        actions: Tensor = self.module.forward_exploration({Columns.OBS: states})[Columns.ACTIONS]
        return actions

    def _record(
        self, seeds: Sequence[int], noise: float
    ) -> tuple[EpisodeBatch, list[SingleAgentEpisode]]:
        envs = self._envs(len(seeds))
        notify = partial(self._notify, env=envs.unwrapped, rl_module=self.module)
        recorder = EpisodeRecorder(envs, notify)
        return collect_episodes(recorder, self._act, seeds, noise), recorder.episodes

    def _has_callback(self, event: str) -> bool:
        methods = {getattr(type(callback), event) for callback in self._callbacks}
        return bool(methods - {getattr(RLlibCallback, event)} or self.config[f"callbacks_{event}"])

    def _notify(self, event: str, **kwargs: Any) -> None:
        kwargs |= {"env_runner": self, "metrics_logger": self.metrics}
        functions = getattr(self.config, f"callbacks_{event}")
        make_callback(event, self._callbacks, functions, kwargs=kwargs)


def log_episodes(
    metrics: MetricsLogger, returns: list[float], lengths: list[float], *prefix: str
) -> None:
    """Logs returns, lengths and counts under RLlib's usual keys, such as `episode_return_mean`."""
    for name, values in {"episode_return": returns, "episode_len": lengths}.items():
        for reduce, function in (("mean", fmean), ("min", min), ("max", max)):
            metrics.log_value((*prefix, f"{name}_{reduce}"), function(values), reduce=reduce)
    for name, count in (("num_episodes", len(lengths)), ("num_env_steps_sampled", sum(lengths))):
        metrics.log_value((*prefix, name), int(count), reduce="sum")
        metrics.log_value((*prefix, f"{name}_lifetime"), int(count), reduce="lifetime_sum")
