"""Collects whole episodes from a vector environment. They depend only on the actor and seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from gymnasium.vector import VectorEnv
from torch import Tensor

from storyray.errors import StoryrayError
from storyray.models.randomness import example_keys, normals
from storyray.narrative.ddpg.networks import AgentShape, Transitions
from storyray.narrative.ddpg.replay import as_rows
from storyray.narrative.settings import DdpgSettings

Envs = VectorEnv[Any, Any, Any]


@dataclass(frozen=True)
class EpisodeBatch:
    rows: Tensor
    """Every transition as a row of the replay buffer, one episode after another."""
    totals: Mapping[str, Tensor]
    """Each episode's `return`, its `length`, and the sum of each `reward/...` in its infos."""

    @staticmethod
    def concat(parts: Sequence["EpisodeBatch"]) -> "EpisodeBatch":
        totals = {
            name: torch.cat([part.totals[name] for part in parts]) for name in parts[0].totals
        }
        return EpisodeBatch(torch.cat([part.rows for part in parts]), totals)

    @property
    def means(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.totals.items()}


def agent_shape(states: Space[Any], actions: Space[Any], hidden: int) -> AgentShape:
    if not (isinstance(states, Box) and isinstance(actions, Box) and actions.is_bounded()):
        raise StoryrayError("DDPG needs a Box of observations and a bounded Box of actions.")
    return AgentShape(states.low.size, actions.low.size, hidden)


def episode_seeds(settings: DdpgSettings, seed: int, round_: int) -> list[int]:
    return list(example_keys(settings.episodes, seed, "episodes", round_).abs().tolist())


def noise_at(settings: DdpgSettings, round_: int) -> float:
    """Returns a round's exploration noise. It decays by a half-life, so a run can be extended."""
    decay: float = 0.5 ** (round_ / settings.noise_half_life)
    return settings.final_noise + decay * (settings.noise - settings.final_noise)


def add_noise(actions: Tensor, noise: float, seeds: Tensor, step: int) -> Tensor:
    """Adds Gaussian exploration noise, and clamps so that replay holds the action taken."""
    # Negative counters keep these draws apart from those of an environment with the same seeds.
    counters = -2 - torch.arange(actions.shape[1]) - step * actions.shape[1]
    return (actions + noise * normals(seeds, counters)).clamp(-1, 1)


@torch.no_grad()
def collect_episodes(
    envs: Envs, policy: Callable[[Tensor], Tensor], seeds: Sequence[int], noise: float
) -> EpisodeBatch:
    """Runs one episode in each environment. Steps after an episode's end are discarded."""
    box: Any = envs.single_action_space
    center, scale = (box.high + box.low) / 2, (box.high - box.low) / 2
    noise_seeds, active = torch.tensor(seeds), torch.ones(len(seeds), dtype=torch.bool)
    states = _flat(envs.reset(seed=list(seeds))[0])  # type: ignore[arg-type]
    steps, masks, totals = list[Tensor](), list[Tensor](), dict[str, Tensor]()
    while active.any():
        actions = add_noise(policy(states), noise, noise_seeds, len(steps))
        observations, reward, terminated, truncated, infos = envs.step(
            center + scale * actions.numpy().reshape(-1, *box.shape)
        )
        next_states, rewards = _flat(observations), _flat(reward)[:, 0]
        step = Transitions(states, actions, rewards, next_states, _flat(terminated)[:, 0])
        steps.append(as_rows(step))
        masks.append(active)
        terms = {key: _flat(infos[key])[:, 0] for key in infos if key.startswith("reward/")}
        for name, values in {"return": rewards, "length": torch.ones(len(seeds)), **terms}.items():
            totals[name] = totals.get(name, 0) + values * active
        states, active = next_states, active & ~torch.from_numpy(terminated | truncated)
    return EpisodeBatch(torch.stack(steps, dim=1)[torch.stack(masks, dim=1)], totals)


def _flat(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32).reshape(len(values), -1))
