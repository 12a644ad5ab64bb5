"""DDPG's `Learner`."""

from typing import Any

import torch
from ray.rllib.core import ALL_MODULES, COMPONENT_OPTIMIZER, DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_TRAINED_LIFETIME
from ray.rllib.utils.torch_utils import clip_gradients
from torch import Tensor

from storyray.distributed.ddpg.module import NEXT_Q
from storyray.narrative.ddpg.networks import Transitions
from storyray.narrative.ddpg.trainer import DDPGTrainer

ROWS = "rows"
_TRAINER_STATE = "student"  # the key in stored checkpoints
_COLUMNS = Columns.OBS, Columns.ACTIONS, Columns.REWARDS, Columns.NEXT_OBS, Columns.TERMINATEDS


class DDPGLearner(TorchLearner):
    """Runs a `DDPGTrainer`. The replay buffer lives here, so checkpoints include it."""

    config: Any

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        if config.num_learners:
            torch.set_num_threads(config.threads)  # Ray does not enforce an actor's CPUs
        module: Any = self.module[module_id]
        module.make_target_networks()
        self.trainer = DDPGTrainer(module.agent, module.target, config.settings, config.root_seed)
        for name, optimizer in self.trainer.optimizers.items():
            params = optimizer.param_groups[0]["params"]
            self.register_optimizer(
                module_id=module_id, optimizer_name=name, optimizer=optimizer, params=params
            )
            if config.grad_clip is not None:
                optimizer.register_step_pre_hook(self._clip_gradients)

    def update(self, *args: Any, training_data: Any = None, **kwargs: Any) -> Any:
        """Makes all of an iteration's updates, without RLlib's costly bookkeeping for each."""
        self.before_gradient_based_update(timesteps={})
        rows = torch.tensor(training_data.batch[DEFAULT_MODULE_ID][ROWS])
        metrics = self.trainer.train(rows, self._loss)
        self.metrics.log_dict(metrics, key=DEFAULT_MODULE_ID, reduce="item")
        steps = metrics["updates"] * self.config.train_batch_size_per_learner
        key = ALL_MODULES, NUM_ENV_STEPS_TRAINED_LIFETIME
        self.metrics.log_value(key, steps, reduce="lifetime_sum")
        self.after_gradient_based_update(timesteps={})
        return self.metrics.reduce()

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> Any:
        """Returns the loss of the networks in `fwd_out["networks"]`, by default the sum of both.

        DDPG trains the actor against the critic as just updated, so each update calls this twice:
        for the critic, and then for the actor.
        """
        transitions = Transitions(*(batch[column] for column in _COLUMNS))
        first, *rest = (
            self.trainer.loss(network, transitions, fwd_out[NEXT_Q])
            for network in fwd_out.get("networks", ("critic", "actor"))
        )
        return sum(rest, first)

    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        state = super().get_state(*args, **kwargs)
        if COMPONENT_OPTIMIZER in state:
            tensors = self.trainer.state_dict()
            state[_TRAINER_STATE] = {name: each.clone() for name, each in tensors.items()}
        return state

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if _TRAINER_STATE in state:
            self.trainer.load_state_dict(state[_TRAINER_STATE])

    def _loss(self, network: str, batch: Transitions, next_q: Tensor) -> Any:
        return self.compute_loss_for_module(
            module_id=DEFAULT_MODULE_ID,
            config=self.config,
            batch=dict(zip(_COLUMNS, vars(batch).values(), strict=True)),
            fwd_out={NEXT_Q: next_q, "networks": (network,)},
        )

    def _clip_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        grads = {param: param.grad for param in optimizer.param_groups[0]["params"]}
        limit, method = self.config.grad_clip, self.config.grad_clip_by
        clip_gradients(grads, grad_clip=limit, grad_clip_by=method)
        for param, grad in grads.items():
            param.grad = grad
