"""Real training on Ray. These tests share one private Ray, since it is slow to start."""

import os
import signal
import time

import psutil
import pytest
import ray
import torch

import storyray as api
from storyray.distributed import compat
from storyray.distributed.actors.pool import Actors, RayRolloutWorkers
from storyray.distributed.actors.stalls import restarting_if_stalled
from storyray.distributed.cluster.placement import ROLES, Plan, RoleResources
from storyray.distributed.session import connect
from storyray.distributed.train.launch import launch
from storyray.endings.run import EndingRun
from storyray.endings.training.rollout_workers import (
    LocalRolloutWorkers,
    RolloutRequest,
    ScorerSpec,
)
from storyray.models.randomness import example_keys
from storyray.models.weights import flatten_weights
from storyray.systems.recipes import load_settings
from tests import toy
from tests.cluster.hosts import wait_for
from tests.command import storyray
from tests.local import ON_CPU, TINY, column, train_locally, weights

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield ray.get_runtime_context().gcs_address


def kill_child(title):
    (victim, *_) = (
        child
        for child in psutil.Process().children(recursive=True)
        if child.status() != psutil.STATUS_ZOMBIE and title in " ".join(child.cmdline())
    )
    os.kill(victim.pid, signal.SIGKILL)


@pytest.fixture
def received(monkeypatch):
    """The size of each object that reaches the driver."""
    sizes, worker = [], ray._private.worker.global_worker
    deserialize = worker.deserialize_objects

    def counting(objects, *arguments, **options):
        sizes.extend(len(each.data or b"") for each in objects)
        return deserialize(objects, *arguments, **options)

    monkeypatch.setattr(worker, "deserialize_objects", counting)
    return sizes


@pytest.mark.parametrize("kind", ["lstm", *toy.SLOW_KINDS])
def test_a_restarted_actor_answers_with_the_weights_of_the_request(tiny, kind):
    share = RoleResources(count=1, cpus=0.1, gpus=0, threads=1)
    spec = ScorerSpec(toy.make_discriminator(), tiny.settings.rewards, tiny.tokenizer)
    blank = toy.make_policy(kind=kind), spec
    actors = Actors.start(*blank, Plan(share, share, share, 1), "float32", wait=120)

    def rewards(workers):
        newer = (toy.make_policy(kind=kind, seed=5), toy.make_discriminator(seed=5))
        generator, discriminator = (workers.publish(flatten_weights(each), 7) for each in newer)
        request = RolloutRequest(
            toy.make_contexts(), example_keys(3, "restart"), 4, 1.0, generator, 6, discriminator
        )
        return lambda: workers.submit(request)()

    ask = rewards(RayRolloutWorkers(actors, stall_seconds=30))
    before = ask()
    kill_child("SamplerActor")
    kill_child("ScorerActor")
    after = ask()
    actors.stop()

    assert (before.version, after.version) == (7, 7)
    assert torch.equal(after.rewards, before.rewards)
    torch.testing.assert_close(
        after.rewards, rewards(LocalRolloutWorkers(*blank, toy.hardware("cpu")))().rewards
    )


@pytest.mark.slow
def test_reward_rises_with_overlap_and_several_actors_and_little_reaches_the_driver(
    tmp_path, received
):
    overrides = [
        *TINY,
        "mle.steps=30",
        "discriminator={steps: 40, batch_size: 32, learning_rate: 0.01}",
        "adversarial={steps: 40, d_steps: 0, batch_size: 32, learning_rate: 0.01, max_lag: 1}",
        "adversarial={teacher_forcing: 0, kl: 0}",  # so that only the reward can be the cause
        "resources.samplers.count=2",
        "resources.scorers.count=2",
    ]

    run = api.train("smoke", "sample", tmp_path, overrides)

    rewards = column(run, "adversarial", "reward")
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15
    assert column(run, "adversarial", "lag") == [0] + [1] * 39
    # One step's endings alone are 6 kB, its branches 144 kB and its weights 50 kB.
    assert 0 < max(received) < 4000


@pytest.mark.parametrize("kind", toy.SLOW_KINDS)
def test_as_little_reaches_the_driver_from_a_pretrained_generator(
    pretrained_run, kind, tmp_path, received
):
    source, overrides = pretrained_run(kind)
    large = "adversarial={steps: 2, batch_size: 64, credit: token}"

    api.train("smoke", "sample", tmp_path, [*overrides, large], reuse=source.path)

    assert 0 < max(received) < 4000


@pytest.mark.slow
def test_adapters_and_own_rewards_train_on_actors_as_in_one_process(pretrained_run, hub, tmp_path):
    source, overrides = pretrained_run("llama with lora")
    rewards = ["rewards.short.function=tests.rewards.functions:brevity"]
    rewards += [f"rewards.mood={{classifier: {hub / 'distilbert'}, label: LABEL_1}}"]
    overrides = [*overrides, *ON_CPU, *rewards, "adversarial={credit: group, batch_size: 8}"]

    overrides += [f"resources.{role}.threads=1" for role in ROLES]

    run = api.train("smoke", "sample", tmp_path / "a", overrides, reuse=source.path)

    local = train_locally(tmp_path / "b", *overrides, source=source)
    torch.testing.assert_close(weights(run), weights(local), atol=1e-4, rtol=0)
    for name in ("reward/short", "reward/mood", "reward/discriminator"):
        assert column(run, "adversarial", name) == pytest.approx(
            column(local, "adversarial", name), abs=1e-4
        )


@pytest.mark.slow
def test_a_reward_that_fails_in_a_scorer_is_named_with_no_traceback(tiny, tmp_path):
    picky = "rewards.picky.function=tests.rewards.functions:only_a_few"

    with pytest.raises(
        api.StoryrayError, match=r"^The reward 'picky' .* raised ValueError: too many"
    ):
        api.train("smoke", "sample", tmp_path, [*TINY, *ON_CPU, picky], reuse=tiny.path)


def test_rays_notice_of_a_workers_death_is_logged_and_not_printed(capfd):
    notices = []
    crash = ray.remote(num_cpus=0, max_retries=0)(lambda: os._exit(1))

    with compat.redirected_notices(notices.append):
        crash.remote()
        wait_for(lambda: any("worker died" in notice for notice in notices), 60)

    assert capfd.readouterr().out == ""


def test_an_actor_that_is_slow_but_at_work_is_left_to_finish(caplog):
    @ray.remote(num_cpus=0, max_restarts=1)
    class BusyActor:
        def spin(self):
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                pass
            return os.getpid()

    actor = BusyActor.remote()
    with restarting_if_stalled([actor], 0.2, "actors"):
        assert ray.get(actor.spin.remote())
    assert "stalled" not in caplog.text


@pytest.mark.slow
def test_an_error_on_rank_0_ends_every_trainer_and_frees_their_resources():
    def job(worker):
        if worker.dist.is_main:
            raise api.StoryrayError("The disk is full.")
        time.sleep(600)

    with pytest.raises(api.StoryrayError, match="The disk is full"):
        launch(job, load_settings("smoke", [*ON_CPU, "resources.trainers.count=2"]), print)

    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.mark.slow
def test_inside_a_job_it_joins_the_cluster_and_refuses_what_that_can_never_have(tmp_path, cluster):
    cores = int(ray.cluster_resources()["CPU"])
    job = {name: value for name, value in os.environ.items() if not name.startswith("STORYRAY")}
    arguments = ("train", "smoke", "--data", "sample", "--out", tmp_path, *TINY, *ON_CPU)

    done = storyray(
        *arguments,
        f"resources.samplers.cpus={cores + 1}",
        env=job | {"RAY_ADDRESS": cluster},
        check=False,
    )

    assert done.returncode == 1
    assert "Lower resources.samplers.cpus" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob("logs/session_*")), "it should not have started a Ray of its own"

    storyray(*arguments, "--address", cluster, env=job)
    assert EndingRun.open(tmp_path).unfinished_phases() == []
    assert not list(tmp_path.glob("logs/session_*"))


@pytest.mark.slow
def test_the_scaling_benchmark_times_both_comparisons(tiny):
    results = api.bench_scaling(tiny.path, repeats=1)

    rewards = results["mean_reward"]  # equal only if both sides did the same work
    assert rewards["through_ray"] == pytest.approx(rewards["in_one_process"], abs=1e-5)
    assert {"ray_overhead", "pipeline_speedup"} <= results.keys()


@pytest.mark.slow
def test_two_trainers_on_beams_make_the_updates_of_one_process(tmp_path, tiny):
    beams = "adversarial={credit: beams, group: 3, batch_size: 15, closeness: 1, fluency: 0.1}"
    settings = [*TINY, beams, "adversarial.epochs=2", "decoding.beams=2"]
    roles = [*ON_CPU, "resources.trainers.count=2", "resources.samplers.count=2"]

    alone = train_locally(tmp_path / "alone", *settings, source=tiny)
    run = api.train("smoke", "sample", tmp_path / "ray", [*settings, *roles], reuse=tiny.path)

    torch.testing.assert_close(weights(run), weights(alone), atol=1e-4, rtol=0)
    for name in ("variety_price", "validation/distinct_2"):
        expected = column(alone, "adversarial", name)
        assert column(run, "adversarial", name) == pytest.approx(expected, abs=1e-4)
