"""DDPG's networks and losses (Lillicrap et al. 2016), for any task with actions from -1 to 1.

Shapes: B transitions, S the width of a state, A the width of an action.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.models.randomness import seeded

_FIRST_ACTIONS = 3e-3  # the reach of the actor's last layer at first, as in Lillicrap et al.
_SATURATION = 1e-3


@dataclass(frozen=True)
class Transitions:
    states: Tensor  # [B, S]
    actions: Tensor  # [B, A]
    rewards: Tensor  # [B]
    next_states: Tensor  # [B, S]
    terminal: Tensor  # [B]: 1 where the task ended, and 0 where it was only cut short


@dataclass(frozen=True)
class AgentShape:
    state: int
    action: int
    hidden: int


class Actor(nn.Module):
    """Two hidden layers, beside a linear path by which an action can follow the state directly."""

    def __init__(self, shape: AgentShape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = _tower(shape.state, shape.hidden, shape.hidden, shape.action)
        self.direct = nn.Linear(shape.state, shape.action, bias=False)
        for weights in (*self.layers[-1].parameters(), self.direct.weight):
            nn.init.uniform_(weights, -_FIRST_ACTIONS, _FIRST_ACTIONS)

    def forward(self, states: Tensor) -> Tensor:
        return self.unbounded(states).tanh()

    def unbounded(self, states: Tensor) -> Tensor:
        return torch.add(self.layers(states), self.direct(states))


class Critic(nn.Module):
    """Q(s, a) is the dot product of a state's tower and an action's (Chourdakis and Reiss 2017).

    The action's tower ends with the action itself, so that Q can be linear in all of its many
    directions without spending a hidden unit on each.
    """

    def __init__(self, shape: AgentShape) -> None:
        super().__init__()
        # A product of two free towers grows with the square of an error, and soon diverges.
        self.state = _tower(shape.state, shape.hidden, shape.hidden, shape.hidden, normalised=True)
        self.action = _tower(shape.action, shape.hidden, shape.hidden, normalised=True)
        self.direct = nn.Linear(shape.state, shape.action)
        self._scale = shape.hidden**-0.5  # as in attention, against growth with the width

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.value(self.situations(states), actions)

    def situations(self, states: Tensor) -> Tensor:
        """The state's tower."""
        return torch.cat([self._scale * self.state(states), self.direct(states)], dim=1)

    def value(self, situations: Tensor, actions: Tensor) -> Tensor:
        return (situations * torch.cat([self.action(actions), actions], dim=1)).sum(1)


class Agent(nn.Module):
    def __init__(self, shape: AgentShape) -> None:
        super().__init__()
        self.actor, self.critic = Actor(shape), Critic(shape)


def new_agent(shape: AgentShape, seed: int) -> Agent:
    with seeded(seed, "agent"):
        return Agent(shape)


@torch.no_grad()
def next_values(target: Agent, states: Tensor, jitter: Tensor) -> Tensor:
    """Q'(s', actor'(s') + jitter). The jitter keeps a narrow peak of the critic's, which the actor
    is sure to find, from feeding on itself (Fujimoto et al. 2018)."""
    values: Tensor = target.critic(states, (target.actor(states) + jitter).clamp(-1, 1))
    return values


def critic_loss(critic: Critic, batch: Transitions, later: Tensor, discount: float) -> Tensor:
    """The squared error from r + discount * `later`, the value of each next state."""
    wanted = batch.rewards + discount * (1 - batch.terminal) * later
    return F.mse_loss(critic(batch.states, batch.actions), wanted)


def actor_loss(agent: Agent, states: Tensor) -> Tensor:
    """-Q(s, actor(s)), and a slight pull from where tanh is flat and an actor would be stuck."""
    unbounded = agent.actor.unbounded(states)
    with torch.no_grad():  # with two towers, the state's needs no gradient
        situation = agent.critic.situations(states)
    value = agent.critic.value(situation, unbounded.tanh())
    loss: Tensor = (_SATURATION * unbounded.square().sum(1) - value).mean()
    return loss


def _tower(*widths: int, normalised: bool = False) -> nn.Sequential:
    """Linear layers with ReLUs between them. The last hidden one may be `normalised`."""
    *hidden, last = (nn.Linear(*sizes) for sizes in pairwise(widths))
    layers: list[nn.Module] = [each for layer in hidden for each in (layer, nn.ReLU())]
    if normalised:
        layers.insert(-1, nn.LayerNorm(last.in_features))
    return nn.Sequential(*layers, last)
