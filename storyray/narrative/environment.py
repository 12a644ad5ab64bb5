"""Telling a story, as a Gymnasium task (Chourdakis and Reiss 2017, section 3.3)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray
from torch import Tensor

from storyray.config.rewards import Reward
from storyray.narrative.narrator import Narrator
from storyray.narrative.run import NarrativeRun
from storyray.narrative.settings import RewardSettings
from storyray.narrative.story_state import STOP, StoryEnvSpec, StoryState
from storyray.rewards.functions import RewardFunctions
from storyray.storage import StoragePath

Array = NDArray[Any]
Info = dict[str, Any]


@dataclass(frozen=True)
class OwnRewards:
    rewards: Mapping[str, Reward] = field(default_factory=dict)
    sentences: Sequence[str] = ()
    """Each event's text."""


class StoryVectorEnv(VectorEnv[Array, Array, Array]):
    """Many stories at the cost of a few matrix products. A finished one waits for `reset`."""

    def __init__(
        self,
        env_spec: StoryEnvSpec,
        scales: RewardSettings,
        num_envs: int,
        own: OwnRewards | None = None,
    ) -> None:
        self._env_spec, self._scales, self.num_envs = env_spec, scales, num_envs
        self._own = own or OwnRewards()
        self._functions = RewardFunctions(self._own.rewards)
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.story_state = StoryState(env_spec, torch.arange(num_envs))
        self.scores = {name: torch.zeros(num_envs) for name in self._own.rewards}
        """What each reward of the user's own gives the stories so far."""
        self.single_observation_space = Box(-1, 1, self.story_state.observation().shape[1:])
        self.single_action_space = Box(-1, 1, env_spec.event_table.vectors.shape[1:])
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: Info | None = None
    ) -> tuple[Array, Info]:
        """With a seed for each story, a story does not depend on the others."""
        if not isinstance(seed, Sequence):
            super().reset(seed=seed)
            seed = self.np_random.integers(2**63, size=self.num_envs).tolist()
        self.story_state = StoryState(self._env_spec, torch.tensor(seed))
        self.story_state.add(self.story_state.opening())
        self.scores = {name: torch.zeros(self.num_envs) for name in self.scores}
        return self.story_state.observation().numpy(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        """The state holds the story's length, so reaching the limit is an end and not a cut."""
        story_state, wanted = self.story_state, torch.tensor(actions, dtype=torch.float32)
        events = story_state.near(wanted)
        terms = {
            f"reward/{name}": (getattr(self._scales, name) * term).numpy()
            for name, term in story_state.rewards(wanted, events).items()
        }
        grown = ((events != STOP) & ~story_state.finished).nonzero()[:, 0]
        story_state.add(events)
        rewards, ended = np.sum(list(terms.values()), axis=0), story_state.finished.numpy()
        for name, gains in self._gains(grown).items():
            terms[f"reward/{name}"] = gains
            rewards += self._own.rewards[name].weight * gains
        return story_state.observation().numpy(), rewards, ended, np.zeros_like(ended), terms

    def _gains(self, grown: Tensor) -> dict[str, Array]:
        """What the new events add to their stories' scores. A story's gains sum to its last score,
        and each event has its own credit at once."""
        gains = {name: torch.zeros(self.num_envs) for name in self.scores}
        if gains and len(grown):
            stories, sentences = self.story_state.stories(), self._own.sentences
            texts = [" ".join(sentences[e] for e in stories[row]) for row in grown.tolist()]
            for name, scores in self.scores.items():
                now = self._functions.score(name, texts)
                gains[name][grown], scores[grown] = now - scores[grown], now
        return {name: each.numpy() for name, each in gains.items()}


class StoryEnv(gymnasium.Env[Array, Array]):
    """The task of a narrative run, as a plain Gymnasium environment: `StoryEnv("runs/narrative")`.

    Its info has each term of the reward, and the numbers of the events so far. It leaves out the
    user's own rewards, since opening a run must not run the code that its settings name.
    """

    def __init__(self, run: str | StoragePath | NarrativeRun) -> None:
        run = run if isinstance(run, NarrativeRun) else NarrativeRun.open(run)
        self._envs = StoryVectorEnv(Narrator(run).env_spec, run.settings.reward, 1)
        self.observation_space = self._envs.single_observation_space
        self.action_space = self._envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        states, _ = self._envs.reset(seed=[int(self.np_random.integers(2**63))])
        return states[0], {"events": self._envs.story_state.stories()[0]}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        states, rewards, ended, _, terms = self._envs.step(action[None])
        info: Info = {name: float(values[0]) for name, values in terms.items()}
        info["events"] = self._envs.story_state.stories()[0]
        return states[0], float(rewards[0]), bool(ended[0]), False, info
