"""DDPG's `RLModule`: the actor, the critic and their target networks."""

import copy
from typing import Any, cast

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from storyray.narrative.ddpg.episodes import agent_shape
from storyray.narrative.ddpg.networks import new_agent, next_q_values

NEXT_Q = "next_q"


class DDPGModule(TorchRLModule, TargetNetworkAPI):
    """Its actions run from -1 to 1. An env runner adds noise and scales them to the task's."""

    def setup(self) -> None:
        states, actions, config = cast(
            Any, (self.observation_space, self.action_space, self.model_config)
        )
        self.agent = new_agent(agent_shape(states, actions, config["hidden"]), config["seed"])

    def make_target_networks(self) -> None:
        self.target = copy.deepcopy(self.agent)

    def get_target_network_pairs(self) -> list[tuple[Any, Any]]:
        return [(self.agent.actor, self.target.actor), (self.agent.critic, self.target.critic)]

    def forward_target(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {Columns.ACTIONS: self.target.actor(batch[Columns.OBS].flatten(1))}

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTIONS: self.agent.actor(batch[Columns.OBS].flatten(1))}

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {NEXT_Q: next_q_values(self.target, batch[Columns.NEXT_OBS], target_noise=0)}
