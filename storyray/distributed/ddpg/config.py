"""DDPG's `AlgorithmConfig`."""

from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from storyray.config.narrative import DdpgSettings
from storyray.config.section import PatienceSettings
from storyray.distributed.ddpg.learner import DDPGLearner
from storyray.distributed.ddpg.module import DDPGModule
from storyray.distributed.ddpg.runner import DDPGEnvRunner
from storyray.training.ddpg.backend import MakeEnvs


class DDPGConfig(AlgorithmConfig):
    """`DDPGConfig().environment("Pendulum-v1").training(tau=0.005).build_algo()`"""

    def __init__(self, algo_class: type | None = None) -> None:
        from storyray.distributed.ddpg.algorithm import DDPG

        super().__init__(algo_class or DDPG)
        self.ddpg = DdpgSettings()
        self.make_envs: MakeEnvs | None = None
        self.threads = 1
        patience = PatienceSettings()
        self.wait_seconds, self.stall_seconds = patience.wait_seconds, patience.stall_seconds
        self.draws = 0
        self.gamma = self.ddpg.discount
        self.env_runners(env_runner_cls=DDPGEnvRunner)
        # Each call brings a runner its weights, so there is nothing else to keep in step.
        self._dont_auto_sync_env_runner_states = True

    def training(self, *, seed: int | None = None, **values: Any) -> Self:
        """Takes the `ddpg` settings by name. `seed` is behind every draw, and leaves the process's
        own generators alone."""
        self.ddpg = DdpgSettings.model_validate(self.ddpg.model_dump() | values)
        self.gamma = self.ddpg.discount
        self.draws = self.draws if seed is None else seed
        return self

    def vector_environment(self, make_envs: MakeEnvs) -> Self:
        """In place of `environment`, for a task that steps many episodes at once by itself."""
        self.make_envs = make_envs
        return self

    def validate(self) -> None:
        super().validate()
        if self.num_learners:
            raise ValueError("DDPG's one learner is in the algorithm's process: num_learners is 0.")

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(
            DDPGModule, model_config={"hidden": self.ddpg.hidden, "seed": self.draws}
        )

    def get_default_learner_class(self) -> type[DDPGLearner]:
        return DDPGLearner
