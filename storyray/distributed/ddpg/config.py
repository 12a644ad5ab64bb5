"""DDPG's `AlgorithmConfig`."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import ValidationError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from storyray.config.settings import TimeoutSettings
from storyray.distributed import compat
from storyray.distributed.ddpg.learner import DDPGLearner
from storyray.distributed.ddpg.module import DDPGModule
from storyray.distributed.ddpg.runner import DDPGEnvRunner
from storyray.errors import StoryrayError
from storyray.narrative.ddpg.backend import MakeEnvs
from storyray.narrative.settings import DdpgSettings

# The attribute that holds each `ddpg` setting. It has RLlib's name, where RLlib has one.
_ATTRIBUTES = {name: name for name in DdpgSettings.model_fields} | {
    "discount": "gamma",
    "actor_learning_rate": "actor_lr",
    "critic_learning_rate": "critic_lr",
    "batch_size": "train_batch_size_per_learner",
}
_BASE_ARGUMENTS = ("lr", "grad_clip", "grad_clip_by")


class DDPGConfig(AlgorithmConfig):
    """`DDPGConfig().environment("Pendulum-v1").training(gamma=0.95, tau=0.005).build_algo()`"""

    default_algo_class: ClassVar[type]  # set where DDPG is defined

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or self.default_algo_class)
        self.make_envs: MakeEnvs | None = None
        self.threads, self.default_seed = 1, 0
        self.check_memory: Callable[[], None] = lambda: None  # raises if a runner was killed for it
        timeouts = TimeoutSettings()
        self.wait_seconds, self.stall_seconds = timeouts.wait_seconds, timeouts.stall_seconds
        self.training(lr=None, **DdpgSettings().model_dump())
        self.evaluation(evaluation_config={"explore": False})
        # These runners have no connectors, so they have no state to keep in step.
        self.env_runners(merge_env_runner_states=False, broadcast_env_runner_states=False)
        self.env_runners(env_runner_cls=DDPGEnvRunner)

    def training(self, **values: Any) -> Self:
        """Sets `gamma`, `tau`, `actor_lr`, `critic_lr` (or `lr` for both), `grad_clip`,
        `grad_clip_by`, `train_batch_size_per_learner`, and any `ddpg` setting of a recipe.

        Values are checked when the algorithm is built, so they can be Tune search spaces.
        """
        known = (*_ATTRIBUTES.values(), *_BASE_ARGUMENTS)
        for name, value in values.items():
            attribute = _ATTRIBUTES.get(name, name)
            # `update_from_dict` passes some of RLlib's other arguments back, unchanged.
            if attribute not in known and (name not in vars(self) or self[name] != value):
                raise StoryrayError(
                    f"DDPG has no use for training({name}=...). It takes {', '.join(known)}."
                )
            setattr(self, attribute, value)
        return self

    def vector_environment(self, make_envs: MakeEnvs) -> Self:
        """Replaces `environment` for a task that has its own vectorised implementation."""
        self.make_envs = make_envs
        return self

    @property
    def settings(self) -> DdpgSettings:
        """The training values, validated as a recipe's `ddpg` section."""
        values = {name: getattr(self, attribute) for name, attribute in _ATTRIBUTES.items()}
        if self.lr is not None:
            for name in ("actor_learning_rate", "critic_learning_rate"):
                if values[name] != DdpgSettings.model_fields[name].default:
                    raise StoryrayError(f"Set either lr or {_ATTRIBUTES[name]}, and not both.")
                values[name] = self.lr
        try:
            return DdpgSettings(**values)
        except ValidationError as error:
            first = error.errors()[0]
            given = f"{_ATTRIBUTES[str(first['loc'][0])]}={first['input']!r}"
            raise StoryrayError(f"training({given}): {first['msg']}.") from None

    @property
    def root_seed(self) -> int:
        """The seed of every draw. `debugging(seed=)` also seeds the process's global generators,
        and `default_seed` does not."""
        return self.default_seed if self.seed is None else int(self.seed)

    def validate(self) -> None:
        super().validate()
        episodes = self.settings.episodes
        gpus = self.num_gpus_per_learner or self.num_gpus_per_env_runner
        refusals = {
            "has one learner. Set num_learners to 0 or 1": self.num_learners > 1,
            "runs on CPUs. Ask for no GPU": gpus,
            "runs no connectors. Use a Gymnasium wrapper": compat.has_connectors(self),
            "reads no model_config. Set training(hidden=...)": self.model_config,
            "needs its local env runner. Leave it on": not self.create_local_env_runner,
            f"divides training(episodes={episodes}) among its env runners. Set that in place of "
            "num_envs_per_env_runner": self.num_envs_per_env_runner != 1,
        }
        for message, applies in refusals.items():
            if applies:
                raise StoryrayError(f"DDPG {message}.")

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Any:
        config = super().from_state(state)
        if stored := vars(config).pop("ddpg", None):  # as in the first release's checkpoints
            config.training(lr=None, **stored.model_dump())
            config.default_seed, config.seed = state["draws"], None
        return config

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        model_config = {"hidden": self.settings.hidden, "seed": self.root_seed}
        return RLModuleSpec(DDPGModule, model_config=model_config)

    def get_default_learner_class(self) -> type[DDPGLearner]:
        return DDPGLearner
