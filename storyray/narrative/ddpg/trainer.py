"""The DDPG update (Lillicrap et al. 2016), and all the state that it needs.

`DDPGTrainer.train` corresponds to Stable-Baselines3's `TD3.train`, with one critic and no delay.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from storyray.errors import diverged
from storyray.models.randomness import derive_seed
from storyray.models.weights import add_prefix, strip_prefix
from storyray.narrative.ddpg import networks
from storyray.narrative.ddpg.networks import Agent, Transitions
from storyray.narrative.ddpg.replay import ReplayBuffer
from storyray.narrative.settings import DdpgSettings
from storyray.training.train_state import load_optimizer_state, optimizer_state

LossFunction = Callable[[str, Transitions, Tensor], Tensor]
"""Stands in for `DDPGTrainer.loss`, so that RLlib's learner can override the losses."""


class DDPGTrainer:
    """DDPG's networks, target networks, optimisers and replay buffer."""

    def __init__(self, agent: Agent, target: Agent, settings: DdpgSettings, seed: int) -> None:
        self.agent, self.target, self._settings, self._seed = agent, target, settings, seed
        self.rounds = 0
        self._replay = ReplayBuffer(agent.actor.shape, settings.replay)
        rates = {"actor": settings.actor_learning_rate, "critic": settings.critic_learning_rate}
        self.optimizers = {
            name: torch.optim.Adam(agent.get_submodule(name).parameters(), rate, fused=True)
            for name, rate in rates.items()
        }
        self._params = list[Tensor](agent.parameters())
        self._target_params = list[Tensor](target.parameters())

    def train(self, rows: Tensor, loss: LossFunction | None = None) -> dict[str, float]:
        """Adds a round's transitions to replay, and makes `updates_per_step` updates for each."""
        self._replay.add(rows)
        updates = math.ceil(len(rows) * self._settings.updates_per_step)
        rng = torch.Generator().manual_seed(derive_seed(self._seed, "replay", self.rounds))
        losses, size = torch.zeros(2), self._settings.batch_size
        for _ in range(updates):
            batch = self._replay[torch.randint(len(self._replay), (size,), generator=rng)]
            noise = self._settings.target_noise * torch.randn(batch.actions.shape, generator=rng)
            losses += self.update(batch, noise, loss or self.loss)
        if not all(tensor.isfinite().all() for tensor in (losses, *self._params)):
            raise diverged("a weight")
        self.rounds += 1
        critic, actor = (losses / updates).tolist()
        return {"critic_loss": critic, "actor_loss": actor, "updates": updates}

    def update(self, batch: Transitions, target_noise: Tensor, loss: LossFunction) -> Tensor:
        """Steps the critic, then the actor, then the target networks. Returns the two losses."""
        next_q = networks.next_q_values(self.target, batch.next_states, target_noise)
        critic = self._gradient_step("critic", loss("critic", batch, next_q))
        actor = self._gradient_step("actor", loss("actor", batch, next_q))
        with torch.no_grad():  # Polyak averaging: target += tau * (online - target)
            torch._foreach_lerp_(self._target_params, self._params, self._settings.tau)
        return torch.stack([critic, actor])

    def loss(self, network: str, batch: Transitions, next_q: Tensor) -> Tensor:
        """Returns the "critic" loss, the squared TD error, or the "actor" loss, -Q(s, actor(s))."""
        if network == "critic":
            return networks.critic_loss(self.agent.critic, batch, next_q, self._settings.discount)
        return networks.actor_loss(self.agent, batch.states)

    def state_dict(self) -> dict[str, Tensor]:
        state = add_prefix("agent", self.agent.state_dict()) | add_prefix(
            "target", self.target.state_dict()
        )
        for name, optimizer in self.optimizers.items():
            state |= add_prefix(f"optimizer.{name}", optimizer_state(optimizer))
        state |= add_prefix("replay", self._replay.state_dict())
        return state | {"rounds": torch.tensor(self.rounds)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.agent.load_state_dict(strip_prefix("agent", state))
        self.target.load_state_dict(strip_prefix("target", state))
        for name, optimizer in self.optimizers.items():
            load_optimizer_state(optimizer, strip_prefix(f"optimizer.{name}", state))
        self._replay.load_state_dict(strip_prefix("replay", state))
        self.rounds = int(state["rounds"])

    def _gradient_step(self, network: str, loss: Tensor) -> Tensor:
        optimizer = self.optimizers[network]
        optimizer.zero_grad()
        torch.autograd.backward(loss, inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        return loss.detach()
