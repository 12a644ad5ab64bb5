"""DDPG on RLlib. These tests share one private Ray."""

import copy
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from ray import tune
from ray.rllib.algorithms import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.columns import Columns

import storyray as api
from storyray.distributed.ddpg import DDPG, DDPGConfig
from storyray.distributed.ddpg.learner import DDPGLearner
from storyray.distributed.session import connect
from storyray.narrative.ddpg.backend import LocalDDPGBackend
from storyray.narrative.ddpg.networks import actor_loss
from storyray.narrative.settings import DdpgSettings
from tests.distributed.test_on_ray import kill_child
from tests.local import TINY_NARRATIVE, column

pytestmark = pytest.mark.ray

short_pendulums = partial(
    gymnasium.make_vec, "Pendulum-v1", vectorization_mode="sync", max_episode_steps=5
)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield


def small(**training):
    """Two episodes of five steps in each round."""
    config = DDPGConfig().vector_environment(short_pendulums)
    return config.training(episodes=2, hidden=8, train_batch_size_per_learner=4, **training)


def assert_same_state(one, other):
    torch.testing.assert_close(one.trainer.state_dict(), other.trainer.state_dict(), atol=0, rtol=0)


def mean_return(results):
    return results["env_runners"]["episode_return_mean"]


def test_it_swings_a_pendulum_up_and_a_checkpoint_goes_on_exactly(tmp_path):
    config = DDPGConfig().environment("Pendulum-v1").evaluation(evaluation_duration=30)
    config.training(episodes=10, hidden=48, updates_per_step=0.5, gamma=0.95, tau=0.03)
    algorithm = config.training(actor_lr=1e-3, critic_lr=3e-3).build_algo()

    before = mean_return(algorithm.evaluate())
    results = [algorithm.train() for _ in range(3)]
    assert before < -900 < -300 < mean_return(algorithm.evaluate())
    assert results[-1]["env_runners"]["num_env_steps_sampled_lifetime"] == 6000
    assert results[-1]["env_runners"]["num_episodes"] == 10
    assert results[-1]["learners"]["default_policy"]["updates"] == 1000

    restored = Algorithm.from_checkpoint(algorithm.save_to_path(tmp_path))
    assert restored.train_round() == algorithm.train_round()
    assert_same_state(restored, algorithm)


def test_rllibs_names_and_seed_train_as_the_recipes_names_do_without_ray():
    config = small(gamma=0.5, tau=0.2, actor_lr=0.02, critic_lr=0.03).debugging(seed=7)
    settings = {"discount": 0.5, "tau": 0.2, "episodes": 2, "hidden": 8, "batch_size": 4}
    settings |= {"actor_learning_rate": 0.02, "critic_learning_rate": 0.03}
    algorithm = config.build_algo()
    local = LocalDDPGBackend(short_pendulums, DdpgSettings(**settings), seed=7)
    module, states = algorithm.get_module(), torch.randn(4, 3)

    assert [algorithm.train_round() for _ in "12"] == [local.train_round() for _ in "12"]
    assert_same_state(algorithm, local)
    actions = module.forward_inference({Columns.OBS: states})[Columns.ACTIONS]
    torch.testing.assert_close(actions, local.trainer.agent.actor(states))
    assert DDPGConfig().training(**settings).settings == config.settings
    assert DDPGConfig().update_from_dict(config.to_dict()).settings == config.settings


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.training(num_epochs=3), r"no use for training\(num_epochs"),
        (lambda c: c.training(gamma=2), r"training\(gamma=2\): .* less than 1"),
        (lambda c: c.training(lr=0.1, actor_lr=0.2), "either lr or actor_lr"),
        (lambda c: c.learners(num_learners=2), "one learner"),
        (lambda c: c.env_runners(env_to_module_connector=print), "no connectors"),
        (lambda c: c.env_runners(num_envs_per_env_runner=4), r"episodes=2"),
        (lambda c: c.rl_module(model_config={"fcnet_hiddens": [4]}), "hidden="),
    ],
)
def test_what_would_be_ignored_or_is_out_of_bounds_is_refused(change, message):
    with pytest.raises(api.StoryrayError, match=message):
        change(small()).build_algo()


def test_updates_go_through_the_learners_loss_and_gradient_clipping():
    class FrozenActor(DDPGLearner):
        def compute_loss_for_module(self, *, fwd_out, **kwargs):
            loss = super().compute_loss_for_module(fwd_out=fwd_out, **kwargs)
            return loss * ("critic" in fwd_out["networks"])

    config = small(grad_clip=1e-6, grad_clip_by="value").learners(learner_class=FrozenActor)
    algorithm = config.build_algo()
    agent = algorithm.trainer.agent
    before = copy.deepcopy(agent)
    algorithm.train()

    assert agent.actor.direct.weight.equal(before.actor.direct.weight)
    assert not agent.critic.direct.weight.equal(before.critic.direct.weight)
    assert max(each.grad.abs().max() for each in agent.critic.parameters()) == 1e-6


def test_the_loss_of_a_forward_pass_is_the_critics_plus_the_actors():
    learner = small(gamma=0).build_algo().learner_group._learner
    states, actions, rewards = torch.randn(6, 3), torch.rand(6, 1), torch.randn(6)
    columns = {Columns.OBS: states, Columns.ACTIONS: actions, Columns.REWARDS: rewards}
    columns |= {Columns.NEXT_OBS: states, Columns.TERMINATEDS: torch.zeros(6)}
    batch, agent = {"default_policy": columns}, learner.trainer.agent

    losses = learner.compute_losses(fwd_out=learner.module.forward_train(batch), batch=batch)
    expected = (agent.critic(states, actions) - rewards).square().mean() + actor_loss(agent, states)
    torch.testing.assert_close(losses["default_policy"], expected)


def test_callbacks_and_evaluation_see_every_episode_and_change_no_weight(monkeypatch):
    events = Counter()

    class Counting(RLlibCallback):
        def on_episode_step(self, *, env_runner, **kwargs):
            events["evaluation" if env_runner.config.in_evaluation else "training"] += 1

        def on_train_result(self, **kwargs):
            events["results"] += 1

    def log_return(*, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("total", episode.get_return(), reduce="sum")

    config = small().callbacks(Counting, on_episode_end=log_return)
    algorithm = config.evaluation(evaluation_interval=2, evaluation_duration=3).build_algo()
    algorithm.train()
    results = algorithm.train()

    assert events == {"training": 20, "evaluation": 15, "results": 2}
    for part, episodes in ((results, 2), (results["evaluation"], 3)):
        assert part["env_runners"]["total"] == pytest.approx(episodes * mean_return(part))
        assert part["env_runners"]["episode_len_mean"] == 5
    assert mean_return(algorithm.evaluate()) == mean_return(results["evaluation"])

    monkeypatch.delattr("storyray.distributed.ddpg.runner.EpisodeRecorder")
    plain = small().callbacks(on_train_result=lambda **_: None).build_algo()
    plain.train(), plain.train()
    assert_same_state(plain, algorithm)


@pytest.mark.slow
def test_a_checkpoint_of_the_first_release_opens_and_trains_on():
    """That release saved it after one round. The expected metrics are its own second round's."""
    stored = Path(__file__).parents[1] / "runs" / "format-1" / "rllib"
    settings = {"episodes": 1, "hidden": 4, "batch_size": 4, "replay": 400, "discount": 0.5}

    algorithm = Algorithm.from_checkpoint(str(stored))

    assert algorithm.config.settings == DdpgSettings(**settings, updates_per_step=0.05)
    assert (algorithm.config.root_seed, algorithm.trainer.rounds) == (3, 1)
    expected = {"return": -1589.7646, "critic_loss": 73.40457, "actor_loss": 0.0314626}
    expected |= {"length": 200, "noise": 0.971046, "updates": 10}
    assert algorithm.train_round() == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_remote_learner_and_evaluator_resume_exactly_and_equal_local_ones(tmp_path):
    local = small().build_algo()
    config = small().learners(num_learners=1, num_cpus_per_learner=0.5)
    config.env_runners(num_cpus_per_env_runner=0.5)
    config.evaluation(evaluation_interval=1, evaluation_duration=3, evaluation_num_env_runners=1)
    remote = config.build_algo()
    first = remote.train()["evaluation"]
    remote.save_to_path(tmp_path)
    second = remote.train()["evaluation"]
    remote.stop()

    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        assert mean_return(restored.evaluate()) == mean_return(first) != mean_return(second)
        assert mean_return(restored.train()["evaluation"]) == mean_return(second)
        assert second["env_runners"]["num_episodes"] == 3
        local.train(), local.train()
        assert_same_state(restored, local)
    finally:
        restored.stop()


@pytest.mark.slow
def test_tune_searches_over_the_config_and_its_best_checkpoint_opens(tmp_path):
    config = small(lr=tune.grid_search([1e-4, 1e-2]))
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
    one_actor = tune.TuneConfig(max_concurrent_trials=1)
    results = tune.Tuner(DDPG, param_space=config, run_config=run, tune_config=one_actor).fit()

    assert sorted(result.config["lr"] for result in results) == [1e-4, 1e-2]
    assert len({mean_return(result.metrics) for result in results}) == 2
    best = results.get_best_result("env_runners/episode_return_mean", "max")
    trainer = Algorithm.from_checkpoint(best.checkpoint).trainer
    assert trainer.rounds == 2
    assert trainer.optimizers["actor"].defaults["lr"] == best.config["lr"]


@pytest.mark.slow
def test_two_runners_of_which_one_is_killed_train_as_one_process_does(
    tmp_path, tiny_narrative_run, capfd
):
    def kill_once(progress):
        if (progress.phase, progress.step) == ("ddpg", 2):
            kill_child("DDPGEnvRunner")

    overrides = [*TINY_NARRATIVE, "resources.runners=2"]
    run = api.train("narrative", "sample", tmp_path, overrides, on_progress=kill_once)

    assert column(run, "ddpg", "length") == column(tiny_narrative_run, "ddpg", "length")
    torch.testing.assert_close(
        run.load_actor().state_dict(), tiny_narrative_run.load_actor().state_dict()
    )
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
    restarts = []
    config.callbacks(on_env_runners_recreated=lambda **_: restarts.append(1))
    algorithm = config.fault_tolerance(delay_between_env_runner_restarts_s=0).build_algo()
    try:
        algorithm.train_round()
        kill_child("DDPGEnvRunner")
        assert algorithm.train_round()["length"] == 200
        assert restarts == [1]
        algorithm.trainer.rounds = 1000
        with pytest.raises(OverflowError, match="too hard"):
            algorithm.train_round()
    finally:
        algorithm.stop()


@pytest.mark.slow
def test_the_benchmark_gives_both_sides_the_same_work():
    results = api.bench_ddpg(
        2, ("ddpg={episodes: 2, updates_per_step: 0.05}", "resources.runners=0")
    )

    assert results["steps"] == {"storyray": 800, "baseline": 800}
    assert results["updates"] == {"storyray": 40, "baseline": 40}
    rates = results["steps_per_second"]
    assert results["speedup"] == pytest.approx(rates["storyray"] / rates["baseline"])
