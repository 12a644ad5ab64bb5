"""The Gymnasium environments. Their state, action and reward are defined in `story_state.py`."""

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
    """The user's own reward functions, and each event's text for them to read."""

    rewards: Mapping[str, Reward] = field(default_factory=dict)
    sentences: Sequence[str] = ()


class StoryVectorEnv(VectorEnv[Array, Array, Array]):
    """Steps a batch of stories with a few matrix products. A finished one waits for `reset`."""

    def __init__(
        self, spec: StoryEnvSpec, scales: RewardSettings, size: int, own: OwnRewards | None = None
    ) -> None:
        self._env_spec, self._scales, self.num_envs = spec, scales, size
        self._own = own or OwnRewards()
        self._functions = RewardFunctions(self._own.rewards)
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.story_state = StoryState(spec, torch.arange(size))
        self.scores = {name: torch.zeros(size) for name in self._own.rewards}
        """Each of the user's rewards, for the stories so far."""
        self.single_observation_space = Box(-1, 1, self.story_state.observation().shape[1:])
        self.single_action_space = Box(-1, 1, spec.table.vectors.shape[1:])
        self.observation_space = batch_space(self.single_observation_space, size)
        self.action_space = batch_space(self.single_action_space, size)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: Info | None = None
    ) -> tuple[Array, Info]:
        """Samples opening events. Given a seed for each story, none depends on the others."""
        if not isinstance(seed, Sequence):
            super().reset(seed=seed)
            seed = self.np_random.integers(2**63, size=self.num_envs).tolist()
        self.story_state = StoryState(self._env_spec, torch.tensor(seed))
        self.story_state.append(self.story_state.sample_opening())
        self.scores = {name: torch.zeros(self.num_envs) for name in self.scores}
        return self.story_state.observation().numpy(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        """Appends an event to each story. The info has each term of the reward.

        The state includes the story's length, so the length limit terminates and never truncates.
        """
        state, action_tensor = self.story_state, torch.tensor(actions, dtype=torch.float32)
        events = state.action_to_event(action_tensor)
        info = {
            f"reward/{name}": (getattr(self._scales, name) * term).numpy()
            for name, term in state.reward_terms(action_tensor, events).items()
        }
        rewards = np.sum(list(info.values()), axis=0)
        extended = ((events != STOP) & ~state.finished).nonzero()[:, 0]
        state.append(events)
        for name, reward in self._own.rewards.items():  # these are logged before their weight
            info[f"reward/{name}"] = self._score_increase(name, extended)
            rewards += reward.weight * info[f"reward/{name}"]
        terminated = state.finished.numpy()
        return state.observation().numpy(), rewards, terminated, np.zeros_like(terminated), info

    def _score_increase(self, name: str, rows: Tensor) -> Array:
        """Returns what the new events in `rows` add to a user's reward, for immediate credit."""
        before = self.scores[name].clone()
        if len(rows):
            stories, sentences = self.story_state.stories(), self._own.sentences
            texts = [" ".join(sentences[e] for e in stories[row]) for row in rows.tolist()]
            self.scores[name][rows] = self._functions.score(name, [""] * len(texts), texts)
        return (self.scores[name] - before).numpy()


class StoryEnv(gymnasium.Env[Array, Array]):
    """The task of a narrative run, as a plain Gymnasium environment: `StoryEnv("runs/narrative")`.

    Its info has each term of the reward, and the ids of the events so far. It leaves out the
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
        states, rewards, terminated, _, terms = self._envs.step(action[None])
        info: Info = {name: float(values[0]) for name, values in terms.items()}
        info["events"] = self._envs.story_state.stories()[0]
        return states[0], float(rewards[0]), bool(terminated[0]), False, info
