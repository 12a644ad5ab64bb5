"""DDPG as a phase of training sees it."""

import copy
from collections.abc import Callable
from typing import Protocol

from storyray.config.narrative import DdpgSettings
from storyray.models.ddpg import new_agent
from storyray.training.ddpg.play import Envs, episode_seeds, noise_at, play, shape_of
from storyray.training.ddpg.student import Student

MakeEnvs = Callable[[int], Envs]
"""Makes that many copies of a task."""


class Engine(Protocol):
    @property
    def student(self) -> Student: ...

    def round(self) -> dict[str, float]:
        """Plays episodes with noise, learns from replay, and gives the round's figures."""


class LocalEngine:
    """All in one process: the twin that the RLlib algorithm must equal."""

    def __init__(self, make_envs: MakeEnvs, settings: DdpgSettings, seed: int) -> None:
        self._envs, self._settings, self._seed = make_envs(settings.episodes), settings, seed
        spaces = self._envs.single_observation_space, self._envs.single_action_space
        agent = new_agent(shape_of(*spaces, settings.hidden), seed)
        self.student = Student(agent, copy.deepcopy(agent), settings, seed)

    def round(self) -> dict[str, float]:
        student, settings = self.student, self._settings
        seeds = episode_seeds(settings, self._seed, student.rounds)
        noise = noise_at(settings, student.rounds)
        played = play(self._envs, student.agent.actor, seeds, noise)
        return played.means | student.learn(played.rows) | {"noise": noise}
