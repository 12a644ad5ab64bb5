"""The interface by which a training phase runs DDPG, and its implementation in one process."""

import copy
from collections.abc import Callable
from typing import Protocol

from storyray.narrative.ddpg import episodes
from storyray.narrative.ddpg.networks import new_agent
from storyray.narrative.ddpg.trainer import DDPGTrainer
from storyray.narrative.settings import DdpgSettings

MakeEnvs = Callable[[int], episodes.Envs]
"""Makes a vector environment with that many copies of a task."""


class DDPGBackend(Protocol):
    @property
    def trainer(self) -> DDPGTrainer: ...

    def train_round(self) -> dict[str, float]:
        """Collects episodes with exploration noise, trains from replay, and returns metrics."""


class LocalDDPGBackend:
    """DDPG without Ray. Sweeps use it, and the RLlib algorithm is tested against it."""

    def __init__(self, make_envs: MakeEnvs, settings: DdpgSettings, seed: int) -> None:
        self._envs, self._settings, self._seed = make_envs(settings.episodes), settings, seed
        spaces = self._envs.single_observation_space, self._envs.single_action_space
        agent = new_agent(episodes.agent_shape(*spaces, settings.hidden), seed)
        self.trainer = DDPGTrainer(agent, copy.deepcopy(agent), settings, seed)

    def train_round(self) -> dict[str, float]:
        trainer, settings = self.trainer, self._settings
        seeds = episodes.episode_seeds(settings, self._seed, trainer.rounds)
        noise = episodes.noise_at(settings, trainer.rounds)
        batch = episodes.collect_episodes(self._envs, trainer.agent.actor, seeds, noise)
        return batch.means | trainer.train(batch.rows) | {"noise": noise}
