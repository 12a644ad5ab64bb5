"""DDPG on RLlib. These tests share one private Ray."""

import gymnasium
import pytest
import torch
from ray.rllib.core.columns import Columns

import storyray as api
from storyray.distributed.ddpg import DDPG, DDPGConfig
from storyray.distributed.session import connect
from storyray.training.ddpg.episodes import collect_episodes
from tests.distributed.test_on_ray import kill_child
from tests.local import SHORT_TALE, column

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield


def test_it_swings_a_pendulum_up_and_a_checkpoint_goes_on_exactly(tmp_path):
    config = DDPGConfig().environment("Pendulum-v1").env_runners(num_env_runners=0)
    config.training(episodes=10, hidden=48, updates_per_step=0.5, discount=0.95, tau=0.03)
    algorithm = config.training(actor_learning_rate=1e-3, critic_learning_rate=3e-3).build_algo()

    def score(trained):
        module, envs = (
            trained.learner_group._learner.module["default_policy"],
            gymnasium.make_vec("Pendulum-v1", 30),
        )
        return collect_episodes(
            envs, lambda s: module.forward_target({Columns.OBS: s})[Columns.ACTIONS], range(30), 0
        ).means["return"]

    before = score(algorithm)
    results = [algorithm.train() for _ in range(3)]
    assert before < -900 < -200 < score(algorithm)
    assert results[-1]["env_runners"]["num_env_steps_sampled_lifetime"] == 6000

    restored = DDPG.from_checkpoint(algorithm.save_to_path(tmp_path))
    assert restored.train_round() == algorithm.train_round()
    torch.testing.assert_close(
        restored.trainer.state_dict(), algorithm.trainer.state_dict(), atol=0, rtol=0
    )


def test_two_runners_of_which_one_is_killed_train_as_one_process_does(tmp_path, narrated, capfd):
    def kill_once(progress):
        if (progress.phase, progress.step) == ("ddpg", 2):
            kill_child("DDPGEnvRunner")

    overrides = [*SHORT_TALE, "resources.runners=2"]
    run = api.train("narrative", "sample", tmp_path, overrides, on_progress=kill_once)

    assert column(run, "ddpg", "length") == column(narrated, "ddpg", "length")
    torch.testing.assert_close(run.load_actor().state_dict(), narrated.load_actor().state_dict())
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_lone_runner_comes_back_and_an_error_in_the_task_is_raised():
    class Brittle(gymnasium.Wrapper):
        def step(self, action):
            if abs(action[0]) == 2:
                raise OverflowError("too hard a push")
            return super().step(action)

    def make_envs(count):
        return gymnasium.make_vec("Pendulum-v1", count, "sync", wrappers=[Brittle])

    config = DDPGConfig().vector_environment(make_envs).env_runners(num_env_runners=1)
    config.training(episodes=1, updates_per_step=0.01, noise=0, final_noise=99, noise_half_life=1e3)
    algorithm = config.fault_tolerance(delay_between_env_runner_restarts_s=0).build_algo()
    try:
        algorithm.train_round()
        kill_child("DDPGEnvRunner")
        assert algorithm.train_round()["length"] == 200
        algorithm.trainer.rounds = 1000
        with pytest.raises(OverflowError, match="too hard"):
            algorithm.train_round()
    finally:
        algorithm.stop()


@pytest.mark.slow
def test_the_benchmark_gives_both_sides_the_same_work():
    figures = api.bench_ddpg(
        2, ("ddpg={episodes: 2, updates_per_step: 0.05}", "resources.runners=0")
    )

    assert figures["steps"] == {"storyray": 800, "baseline": 800}
    assert figures["updates"] == {"storyray": 40, "baseline": 40}
    rates = figures["steps_per_second"]
    assert figures["speedup"] == pytest.approx(rates["storyray"] / rates["baseline"])
