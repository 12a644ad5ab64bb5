"""Playing whole episodes, all at once. What happens depends on the actor and the seeds alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from gymnasium.vector import VectorEnv
from torch import Tensor

from storyray.config.narrative import DdpgSettings
from storyray.errors import StoryrayError
from storyray.models.ddpg import AgentShape, Transitions
from storyray.models.randomness import example_keys, normals
from storyray.training.ddpg.replay import as_rows

Envs = VectorEnv[Any, Any, Any]

_TERM = "reward/"


@dataclass(frozen=True)
class Played:
    rows: Tensor
    """Every transition, as the replay buffer keeps them, one episode after another."""
    totals: Mapping[str, Tensor]
    """For each episode: its `return`, its `length`, and the sum of each `reward/` in its infos."""

    @staticmethod
    def join(parts: Sequence["Played"]) -> "Played":
        totals = {
            name: torch.cat([part.totals[name] for part in parts]) for name in parts[0].totals
        }
        return Played(torch.cat([part.rows for part in parts]), totals)

    @property
    def means(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.totals.items()}


def shape_of(states: Space[Any], actions: Space[Any], hidden: int) -> AgentShape:
    if not (isinstance(states, Box) and isinstance(actions, Box) and actions.is_bounded()):
        raise StoryrayError("DDPG needs a Box of observations and a bounded Box of actions.")
    return AgentShape(states.low.size, actions.low.size, hidden)


def episode_seeds(settings: DdpgSettings, seed: int, round_: int) -> list[int]:
    return list(example_keys(settings.episodes, seed, "episodes", round_).abs().tolist())


def noise_at(settings: DdpgSettings, round_: int) -> float:
    """It does not depend on the number of rounds, so a finished run can be given more."""
    left: float = 0.5 ** (round_ / settings.noise_half_life)
    return settings.final_noise + left * (settings.noise - settings.final_noise)


def explore(actions: Tensor, noise: float, keys: Tensor, step: int) -> Tensor:
    """Clamped, since replay must hold the action that was taken."""
    # Negative counters keep these apart from the draws of an environment that has the same keys.
    counters = -2 - torch.arange(actions.shape[1]) - step * actions.shape[1]
    return (actions + noise * normals(keys, counters)).clamp(-1, 1)


@torch.no_grad()
def play(envs: Envs, act: Callable[[Tensor], Tensor], seeds: Sequence[int], noise: float) -> Played:
    """One episode in each environment. Those that finish early are not listened to again."""
    box: Any = envs.single_action_space
    middle, reach = (box.high + box.low) / 2, (box.high - box.low) / 2
    keys, live = torch.tensor(seeds), torch.ones(len(seeds), dtype=torch.bool)
    states = _flat(envs.reset(seed=list(seeds))[0])  # type: ignore[arg-type]
    steps, counted, totals = list[Tensor](), list[Tensor](), dict[str, Tensor]()
    while live.any():
        actions = explore(act(states), noise, keys, len(steps))
        seen, rewards, ended, cut, infos = envs.step(
            middle + reach * actions.numpy().reshape(-1, *box.shape)
        )
        after, gains = _flat(seen), _flat(rewards)[:, 0]
        steps.append(as_rows(Transitions(states, actions, gains, after, _flat(ended)[:, 0])))
        counted.append(live)
        terms = {name: _flat(each)[:, 0] for name, each in infos.items() if name.startswith(_TERM)}
        for name, values in {"return": gains, "length": torch.ones(len(live)), **terms}.items():
            totals[name] = totals.get(name, 0) + values * live
        states, live = after, live & ~torch.from_numpy(ended | cut)
    return Played(torch.stack(steps, dim=1)[torch.stack(counted, dim=1)], totals)


def _flat(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32).reshape(len(values), -1))
