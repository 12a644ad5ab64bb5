"""Builds RLlib's episode objects as a vector environment is stepped."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import normalize_action

from storyray.narrative.ddpg.episodes import Envs


class EpisodeRecorder(VectorWrapper):
    """Records each environment's first episode, and calls `notify` with RLlib's episode events."""

    def __init__(self, envs: Envs, notify: Callable[..., None]) -> None:
        super().__init__(envs)
        self._notify = notify
        self.episodes = [SingleAgentEpisode() for _ in range(envs.num_envs)]

    def reset(self, **kwargs: Any) -> Any:
        observations, infos = self.env.reset(**kwargs)
        for index, episode in enumerate(self.episodes):
            self._notify("on_episode_created", episode=episode, env_index=index)
            episode.add_env_reset(np.array(observations[index]), _info_of(index, infos))
            self._notify("on_episode_start", episode=episode, env_index=index)
        return observations, infos

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        for index, episode in enumerate(self.episodes):
            if episode.is_done:
                continue
            episode.add_env_step(
                np.array(observations[index]),
                normalize_action(actions[index], self.single_action_space),
                float(rewards[index]),
                _info_of(index, infos),
                terminated=bool(terminated[index]),
                truncated=bool(truncated[index]),
            )
            self._notify("on_episode_step", episode=episode, env_index=index)
            if episode.is_done:
                self._notify(
                    "on_episode_end", episode=episode, env_index=index, prev_episode_chunks=[]
                )
        return result


def _info_of(index: int, infos: dict[str, Any]) -> dict[str, Any]:
    """Returns one environment's info. In a vector's infos, `_key` marks those that have `key`."""
    return {
        key: _info_of(index, values) if isinstance(values, dict) else values[index]
        for key, values in infos.items()
        if not key.startswith("_") and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }
