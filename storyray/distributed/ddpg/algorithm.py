"""DDPG's `Algorithm`."""

import tempfile
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import metrics
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from storyray.distributed.ddpg.config import DDPGConfig
from storyray.distributed.ddpg.learner import ROWS
from storyray.distributed.stalls import restarting_if_stalled
from storyray.errors import StoryrayError
from storyray.training.ddpg.episodes import EpisodeBatch, episode_seeds, noise_at
from storyray.training.ddpg.trainer import DDPGTrainer

_FIGURES = "ddpg"


class DDPG(Algorithm):
    """An iteration is a round: the runners play `episodes` between them, and the learner learns."""

    config: Any
    _logdir: Any

    @classmethod
    def get_default_config(cls) -> DDPGConfig:
        return DDPGConfig()

    @property
    def trainer(self) -> DDPGTrainer:
        group: Any = self.learner_group
        trainer: DDPGTrainer = group._learner.trainer
        return trainer

    def train_round(self) -> dict[str, float]:
        return {name: float(value) for name, value in cast(Any, self).train()[_FIGURES].items()}

    def training_step(self) -> None:
        settings, trainer = self.config.ddpg, self.trainer
        noise = noise_at(settings, trainer.rounds)
        played = self._play(episode_seeds(settings, self.config.draws, trainer.rounds), noise)
        batch = SampleBatch({ROWS: played.rows.numpy()}).as_multi_agent()
        assert self.learner_group is not None
        assert self.metrics is not None
        (learned,) = self.learner_group.update(batch=batch)

        figures = played.means | learned[DEFAULT_MODULE_ID] | {"noise": noise}
        self.metrics.log_dict(figures, key=_FIGURES, reduce="item")
        log = partial(self.metrics.log_dict, key=metrics.ENV_RUNNER_RESULTS)
        log({metrics.EPISODE_RETURN_MEAN: figures["return"]}, reduce="item")
        log({metrics.NUM_ENV_STEPS_SAMPLED_LIFETIME: len(played.rows)}, reduce="lifetime_sum")

    def _play(self, seeds: Sequence[int], noise: float) -> EpisodeBatch:
        """RLlib drops a dead runner's answer without a word, so its share is asked for again."""
        runners: Any = self.env_runner_group
        actor = parameters_to_vector(self.trainer.agent.actor.parameters()).detach()
        shares = torch.tensor(seeds).tensor_split(
            max(1, min(self.config.num_env_runners, len(seeds)))
        )
        calls = [
            partial(_sample, n, actor, share.tolist(), noise) for n, share in enumerate(shares)
        ]
        answers: dict[int, EpisodeBatch] = {}
        deadline = time.monotonic() + self.config.wait_seconds
        while left := [call for number, call in enumerate(calls) if number not in answers]:
            if not self.config.num_env_runners:
                found = [left[0](self.env_runner)]
            elif healthy := runners.healthy_env_runner_ids()[: len(left)]:
                actors = [runners._worker_manager.actors()[number] for number in healthy]
                with restarting_if_stalled(actors, self.config.stall_seconds, "env runners"):
                    found = runners.foreach_env_runner(
                        left[: len(healthy)], local_env_runner=False, remote_worker_ids=healthy
                    )
            elif time.monotonic() > deadline:
                raise StoryrayError(
                    f"No env runner came back within {self.config.wait_seconds:g} seconds. Free "
                    "the cluster, or raise resources.wait_seconds."
                )
            else:
                found = []
                time.sleep(0 if self.restore_env_runners(runners) else 1)
            for number, answer in found:
                if isinstance(answer, Exception):
                    raise answer
                answers[number] = answer
        return EpisodeBatch.concat([answers[number] for number in sorted(answers)])

    def _setup_logdir(self) -> None:
        """Outside Tune, RLlib would leave a folder in ~/ray_results for every start."""
        if self._storage is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="storyray-")
            self._logdir = self._scratch.name
        else:
            cast(Any, super())._setup_logdir()


def _sample(
    number: int, actor: Tensor, seeds: Sequence[int], noise: float, runner: Any
) -> tuple[int, EpisodeBatch | Exception]:
    try:
        return number, runner.sample(actor=actor, seeds=seeds, noise=noise)
    except Exception as error:  # raised here, RLlib would restart the runner and try for ever
        return number, error
