"""DDPG's `EnvRunner`."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import ray
import torch
from gymnasium.vector import SyncVectorEnv
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils.checkpoints import Checkpointable
from torch import Tensor
from torch.nn.utils import vector_to_parameters

from storyray.training.ddpg.episodes import Envs, EpisodeBatch, collect_episodes


class DDPGEnvRunner(EnvRunner, Checkpointable):
    """A call names its weights and seeds, so a restarted runner answers as any other would."""

    def __init__(self, *, config: Any, env_creator: Any = None, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        if self.worker_index:
            torch.set_num_threads(config.threads)  # Ray's CPUs are only bookkeeping
        one = partial(env_creator, EnvContext(config.env_config, self.worker_index or 0))
        self._envs = cache(config.make_envs or (lambda count: SyncVectorEnv([one] * count)))
        self.module = config.get_rl_module_spec(spaces=self.get_spaces()).build()

    def sample(self, *, actor: Tensor, seeds: Sequence[int], noise: float) -> EpisodeBatch:  # type: ignore[override]
        vector_to_parameters(actor, self.module.agent.actor.parameters())
        return collect_episodes(self._envs(len(seeds)), self._act, seeds, noise)

    def get_spaces(self) -> dict[str, Any]:
        envs: Envs = self._envs(1)
        spaces = envs.single_observation_space, envs.single_action_space
        return dict.fromkeys((INPUT_ENV_SPACES, DEFAULT_MODULE_ID), spaces)

    def assert_healthy(self) -> None:
        assert self.module is not None

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """For RLlib's own ways of handing out weights, as after a checkpoint is loaded."""
        if weights := state.get(COMPONENT_RL_MODULE):
            weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
            self.module.set_state(weights.get(DEFAULT_MODULE_ID, weights))

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {"config": self.config}

    def _act(self, states: Tensor) -> Tensor:
        actions: Tensor = self.module.forward_exploration({Columns.OBS: states})[Columns.ACTIONS]
        return actions
