"""DDPG's updates: all that learns and remembers."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from storyray.config.narrative import DdpgSettings
from storyray.errors import diverged
from storyray.models.ddpg import Agent, Transitions, actor_loss, critic_loss, next_values
from storyray.models.randomness import derive_seed
from storyray.training.ddpg.replay import Replay
from storyray.training.learner import load_moments, moments_of, under, within


class Student:
    def __init__(self, agent: Agent, target: Agent, settings: DdpgSettings, seed: int) -> None:
        self.agent, self.target, self._settings, self._seed = agent, target, settings, seed
        self.rounds = 0
        self._replay = Replay(agent.actor.shape, settings.replay)
        rates = {"actor": settings.actor_learning_rate, "critic": settings.critic_learning_rate}
        self.optimizers = {
            name: torch.optim.Adam(agent.get_submodule(name).parameters(), rate, fused=True)
            for name, rate in rates.items()
        }
        self._learned = list[Tensor](agent.parameters())
        self._trailing = list[Tensor](target.parameters())

    def learn(self, rows: Tensor) -> dict[str, float]:
        """A round: remembers new transitions, and makes the updates that they are owed."""
        self._replay.add(rows)
        updates = math.ceil(len(rows) * self._settings.updates_per_step)
        draws = torch.Generator().manual_seed(derive_seed(self._seed, "replay", self.rounds))
        total, size = torch.zeros(2), self._settings.batch_size
        for _ in range(updates):
            batch = self._replay[torch.randint(len(self._replay), (size,), generator=draws)]
            jitter = self._settings.target_noise * torch.randn(batch.actions.shape, generator=draws)
            total += self.update(batch, jitter)
        if not all(each.isfinite().all() for each in (total, *self._learned)):
            raise diverged("a weight")
        self.rounds += 1
        critic, actor = (total / updates).tolist()
        return {"critic_loss": critic, "actor_loss": actor, "updates": updates}

    def update(self, batch: Transitions, jitter: Tensor) -> Tensor:
        """The critic, then the actor, then the targets. Returns the two losses."""
        agent, settings = self.agent, self._settings
        later = next_values(self.target, batch.next_states, jitter)
        critic = self._descend("critic", critic_loss(agent.critic, batch, later, settings.discount))
        actor = self._descend("actor", actor_loss(agent, batch.states))
        with torch.no_grad():
            torch._foreach_lerp_(self._trailing, self._learned, settings.tau)
        return torch.stack([critic, actor])

    def state_dict(self) -> dict[str, Tensor]:
        state = under("agent", self.agent.state_dict()) | under("target", self.target.state_dict())
        for name, optimizer in self.optimizers.items():
            state |= under(f"optimizer.{name}", moments_of(optimizer))
        return (
            state
            | under("replay", self._replay.state_dict())
            | {"rounds": torch.tensor(self.rounds)}
        )

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.agent.load_state_dict(within("agent", state))
        self.target.load_state_dict(within("target", state))
        for name, optimizer in self.optimizers.items():
            load_moments(optimizer, within(f"optimizer.{name}", state))
        self._replay.load_state_dict(within("replay", state))
        self.rounds = int(state["rounds"])

    def _descend(self, name: str, loss: Tensor) -> Tensor:
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        torch.autograd.backward(loss, inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        return loss.detach()
