"""DDPG's networks and losses (Lillicrap et al. 2016), for any task with actions from -1 to 1.

Shapes: B transitions, S the width of a state, A the width of an action.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.models.randomness import seeded

_INIT_RANGE = 3e-3  # of the actor's output weights, as in Lillicrap et al.
_SATURATION_PENALTY = 1e-3


@dataclass(frozen=True)
class Transitions:
    states: Tensor  # [B, S]
    actions: Tensor  # [B, A]
    rewards: Tensor  # [B]
    next_states: Tensor  # [B, S]
    terminated: Tensor  # [B]: 1 at a terminal state, and 0 elsewhere, truncation included


@dataclass(frozen=True)
class AgentShape:
    state: int
    action: int
    hidden: int


class Actor(nn.Module):
    """The deterministic policy: an MLP of two hidden layers plus a linear skip path, then tanh."""

    def __init__(self, shape: AgentShape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = _mlp(shape.state, shape.hidden, shape.hidden, shape.action)
        self.direct = nn.Linear(shape.state, shape.action, bias=False)
        for weights in (*self.layers[-1].parameters(), self.direct.weight):
            nn.init.uniform_(weights, -_INIT_RANGE, _INIT_RANGE)

    def forward(self, states: Tensor) -> Tensor:
        return self.pre_tanh(states).tanh()

    def pre_tanh(self, states: Tensor) -> Tensor:
        return torch.add(self.layers(states), self.direct(states))


class Critic(nn.Module):
    """A two-tower Q-network: state features dot action features (Chourdakis and Reiss 2017).

    The action features include the raw action, so Q can be linear in each action dimension
    without spending a hidden unit on it.
    """

    def __init__(self, shape: AgentShape) -> None:
        super().__init__()
        # Without LayerNorm, an error in both towers is squared by their product, and Q diverges.
        self.state = _mlp(shape.state, shape.hidden, shape.hidden, shape.hidden, layer_norm=True)
        self.action = _mlp(shape.action, shape.hidden, shape.hidden, layer_norm=True)
        self.direct = nn.Linear(shape.state, shape.action)
        self._scale = shape.hidden**-0.5  # as in attention, so that Q does not grow with width

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.q_values(self.state_features(states), actions)

    def state_features(self, states: Tensor) -> Tensor:
        return torch.cat([self._scale * self.state(states), self.direct(states)], dim=1)

    def q_values(self, features: Tensor, actions: Tensor) -> Tensor:
        return (features * torch.cat([self.action(actions), actions], dim=1)).sum(1)


class Agent(nn.Module):
    def __init__(self, shape: AgentShape) -> None:
        super().__init__()
        self.actor, self.critic = Actor(shape), Critic(shape)


def new_agent(shape: AgentShape, seed: int) -> Agent:
    with seeded(seed, "agent"):
        return Agent(shape)


@torch.no_grad()
def next_q_values(target: Agent, next_states: Tensor, target_noise: Tensor | float) -> Tensor:
    """Returns the target networks' Q(s', actor(s') + noise).

    The noise is TD3's target policy smoothing (Fujimoto et al. 2018). It stops the actor from
    exploiting a narrow peak in the critic.
    """
    next_actions = (target.actor(next_states) + target_noise).clamp(-1, 1)
    next_q: Tensor = target.critic(next_states, next_actions)
    return next_q


def critic_loss(critic: Critic, batch: Transitions, next_q: Tensor, gamma: float) -> Tensor:
    """The mean squared TD error."""
    target_q = batch.rewards + gamma * (1 - batch.terminated) * next_q
    return F.mse_loss(critic(batch.states, batch.actions), target_q)


def actor_loss(agent: Agent, states: Tensor) -> Tensor:
    """-Q(s, actor(s)), plus a small penalty that keeps tanh from saturating."""
    pre_tanh = agent.actor.pre_tanh(states)
    with torch.no_grad():  # the actor's gradient does not pass through the state tower
        features = agent.critic.state_features(states)
    q = agent.critic.q_values(features, pre_tanh.tanh())
    loss: Tensor = (_SATURATION_PENALTY * pre_tanh.square().sum(1) - q).mean()
    return loss


def _mlp(*widths: int, layer_norm: bool = False) -> nn.Sequential:
    """Linear layers with ReLUs between them. `layer_norm` applies to the last hidden one."""
    *hidden, last = (nn.Linear(*sizes) for sizes in pairwise(widths))
    layers: list[nn.Module] = [part for layer in hidden for part in (layer, nn.ReLU())]
    if layer_norm:
        layers.insert(-1, nn.LayerNorm(last.in_features))
    return nn.Sequential(*layers, last)
