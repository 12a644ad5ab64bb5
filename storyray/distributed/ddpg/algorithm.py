"""DDPG's `Algorithm`."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from storyray.distributed import compat
from storyray.distributed.actors.stalls import restarting_if_stalled
from storyray.distributed.ddpg.config import DDPGConfig
from storyray.distributed.ddpg.learner import ROWS
from storyray.distributed.ddpg.runner import log_episodes
from storyray.errors import StoryrayError, catching_memory_errors
from storyray.narrative.ddpg.episodes import EpisodeBatch, episode_seeds, noise_at
from storyray.narrative.ddpg.trainer import DDPGTrainer

_ROUND_RESULTS = "ddpg"


class DDPG(compat.TemporaryLogdirMixin, Algorithm):
    """In each iteration, or round, the env runners collect episodes and then the learner trains."""

    config: Any
    metrics: Any
    env_runner_group: Any
    learner_group: Any

    @classmethod
    def get_default_config(cls) -> DDPGConfig:
        return DDPGConfig()

    @property
    def trainer(self) -> DDPGTrainer:
        """The learner's trainer. From a remote learner this is a copy."""
        return cast(DDPGTrainer, self._on_learner(lambda learner: learner.trainer))

    def train_round(self) -> dict[str, float]:
        """Calls `train`, and returns the flat metrics that a `DDPGBackend` must."""
        results = cast(Any, self).train()[_ROUND_RESULTS]
        return {name: float(value) for name, value in results.items()}

    def training_step(self) -> None:
        settings = self.config.settings
        round_, actor_weights = self._on_learner(_round_and_actor)
        noise = noise_at(settings, round_) if self.config.explore else 0.0
        batch = self._collect(
            actor_weights, episode_seeds(settings, self.config.root_seed, round_), noise
        )
        returns, lengths = batch.totals["return"].tolist(), batch.totals["length"].tolist()
        log_episodes(self.metrics, returns, lengths, ENV_RUNNER_RESULTS)

        rows = SampleBatch({ROWS: batch.rows.numpy()}).as_multi_agent()
        results = self.learner_group.update(batch=rows)
        self.metrics.aggregate(results, key=LEARNER_RESULTS)
        # `get_module` returns the local runner's module. The others get weights with each request.
        self.env_runner.set_state({COMPONENT_RL_MODULE: self.get_weights()})

        learner = self.metrics.peek((LEARNER_RESULTS, DEFAULT_MODULE_ID))
        metrics = {name: learner[name] for name in ("critic_loss", "actor_loss", "updates")}
        metrics |= batch.means | {"noise": noise}
        self.metrics.log_dict(metrics, key=_ROUND_RESULTS, reduce="item")

    def _on_learner(self, function: Callable[[Any], Any]) -> Any:
        (result,) = self.learner_group.foreach_learner(function)
        if not result.ok:
            raise result.get()
        return result.get()

    def _collect(self, actor_weights: Tensor, seeds: Sequence[int], noise: float) -> EpisodeBatch:
        """Shards the seeds among the env runners. RLlib silently drops a dead runner's answer, so
        its shard is requested again."""
        config, group = self.config, self.env_runner_group
        shards = torch.tensor(seeds).tensor_split(max(1, min(config.num_env_runners, len(seeds))))
        calls = [
            partial(_request, i, actor_weights, each.tolist(), noise)
            for i, each in enumerate(shards)
        ]
        batches: dict[int, EpisodeBatch] = {}
        deadline = time.monotonic() + config.wait_seconds
        while pending := [call for index, call in enumerate(calls) if index not in batches]:
            if not config.num_env_runners:
                answers = [pending[0](self.env_runner)]
            elif healthy := group.healthy_env_runner_ids()[: len(pending)]:
                actors = [compat.env_runner_actors(group)[index] for index in healthy]
                with restarting_if_stalled(actors, config.stall_seconds, "env runners"):
                    answers = group.foreach_env_runner(
                        pending[: len(healthy)], local_env_runner=False, remote_worker_ids=healthy
                    )
                if len(answers) < len(healthy):
                    config.check_memory()
            else:
                self._await_env_runner(deadline)
                continue
            for index, batch, callback_metrics in answers:
                if isinstance(batch, Exception):
                    raise batch
                batches[index] = batch
                if callback_metrics:
                    self.metrics.aggregate([callback_metrics], key=ENV_RUNNER_RESULTS)
        return EpisodeBatch.concat([batches[index] for index in sorted(batches)])

    def _await_env_runner(self, deadline: float) -> None:
        group, event = self.env_runner_group, "on_env_runners_recreated"
        while not (restored := self.restore_env_runners(group)):
            self.config.check_memory()
            if time.monotonic() > deadline:
                raise StoryrayError(
                    f"No env runner came back within {self.config.wait_seconds:g} seconds. Free "
                    "the cluster, or raise resources.wait_seconds."
                )
            time.sleep(1)
        kwargs = {"algorithm": self, "env_runner_group": group, "env_runner_indices": restored}
        functions = self.config[f"callbacks_{event}"]
        make_callback(event, self.callbacks, functions, kwargs=kwargs | {"is_evaluation": False})


DDPGConfig.default_algo_class = DDPG


def _round_and_actor(learner: Any) -> tuple[int, Tensor]:
    trainer = learner.trainer
    return trainer.rounds, parameters_to_vector(trainer.agent.actor.parameters()).detach()


def _request(
    index: int, actor_weights: Tensor, seeds: Sequence[int], noise: float, runner: Any
) -> tuple[int, EpisodeBatch | Exception, Any]:
    try:
        with catching_memory_errors("env runner"):
            return index, runner.collect(actor_weights, seeds, noise), runner.metrics.reduce()
    except Exception as error:  # if it were raised here, RLlib would restart the runner for ever
        return index, error, None
