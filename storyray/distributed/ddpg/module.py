"""DDPG's `RLModule`: the actor, the critic and their targets."""

import copy
from typing import Any, cast

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from storyray.models.ddpg import new_agent
from storyray.training.ddpg.episodes import agent_shape


class DDPGModule(TorchRLModule, TargetNetworkAPI):
    """Its actions run from -1 to 1 and have no noise. A runner adds noise, and then scales them."""

    def setup(self) -> None:
        chosen: Any = self.model_config
        states, actions = cast(Any, (self.observation_space, self.action_space))
        shape = agent_shape(states, actions, chosen["hidden"])
        self.agent = new_agent(shape, chosen["seed"])

    def make_target_networks(self) -> None:
        self.target = copy.deepcopy(self.agent)

    def get_target_network_pairs(self) -> list[tuple[Any, Any]]:
        return [(self.agent.actor, self.target.actor), (self.agent.critic, self.target.critic)]

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {Columns.ACTIONS: self.target.actor(batch[Columns.OBS].flatten(1))}

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTIONS: self.agent.actor(batch[Columns.OBS].flatten(1))}
