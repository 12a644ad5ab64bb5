"""DDPG's `Learner`."""

from typing import Any

import torch
from ray.rllib.core import COMPONENT_OPTIMIZER, DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from storyray.training.ddpg.trainer import DDPGTrainer

ROWS = "rows"
_STUDENT = "student"


class DDPGLearner(TorchLearner):
    """It keeps the replay buffer, so only new transitions come to it, and checkpoints have it."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        module: Any = self.module[module_id]
        module.make_target_networks()
        self.trainer = DDPGTrainer(module.agent, module.target, config.ddpg, config.draws)
        for name, optimizer in self.trainer.optimizers.items():
            self.register_optimizer(
                module_id=module_id,
                optimizer_name=name,
                optimizer=optimizer,
                params=optimizer.param_groups[0]["params"],
            )

    def update(self, *args: Any, training_data: Any = None, **kwargs: Any) -> dict[str, Any]:
        """All of a round's updates. RLlib's own bookkeeping for one costs more than the update."""
        figures = self.trainer.train(torch.from_numpy(training_data.batch[DEFAULT_MODULE_ID][ROWS]))
        self._weights_seq_no += 1
        return {DEFAULT_MODULE_ID: figures}

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "The actor's loss is of the critic as just updated: see DDPGTrainer."
        )

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if COMPONENT_OPTIMIZER in state:
            state[_STUDENT] = {
                name: each.clone() for name, each in self.trainer.state_dict().items()
            }
        return state

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if _STUDENT in state:
            self.trainer.load_state_dict(state[_STUDENT])
