"""Running out of memory on Ray ends the command at once, with advice."""

import pytest

import storyray as api
from storyray.distributed.session import connect
from storyray.distributed.train.launch import launch
from storyray.endings.training.rollout_workers import RolloutRequest, ScorerSpec
from storyray.errors import OutOfMemory, StoryrayError
from storyray.models.randomness import example_keys
from storyray.models.weights import flatten_weights
from storyray.systems.recipes import load_settings
from tests.local import ON_CPU, TINY, TINY_NARRATIVE

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_a_samplers_allocation_error_is_named_and_not_retried(tiny, tmp_path):
    def job(worker):
        with (tmp_path / "attempts").open("a") as attempts:
            attempts.write("x")
        policy, network = tiny.models.load_policy("mle"), tiny.models.load_discriminator("mle")
        workers = worker.start_workers(
            policy, ScorerSpec(network, tiny.settings.rewards, tiny.tokenizer)
        )
        weights = [workers.publish(flatten_weights(each), 0) for each in (policy, network)]
        contexts, keys = tiny.models.load_contexts()[:1], example_keys(1, "memory")
        workers.submit(RolloutRequest(contexts, keys, 8, 1.0, weights[0], 2**50, weights[1]))()

    with connect("local"), pytest.raises(OutOfMemory, match="The sampler ran out of memory"):
        launch(job, load_settings("smoke", ON_CPU), lambda message: None)
    assert (tmp_path / "attempts").read_text() == "x"


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (lambda out, _: api.train("smoke", "sample", out, TINY), "Lower mle.batch_size"),
        (
            lambda out, _: api.train("narrative", "sample", out, TINY_NARRATIVE),
            "env runner ran out of memory in the ddpg phase. Lower ddpg.episodes .* --from",
        ),
        (
            lambda out, source: api.tune("smoke", "sample", out, TINY, reuse=source.path),
            "trial ran out of memory in the adversarial phase.* raise trial.cpus",
        ),
    ],
    ids=["endings", "narrative", "sweep"],
)
def test_a_kill_by_rays_memory_monitor_gets_advice(tiny, tmp_path, monkeypatch, command, advice):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")  # which any machine is above

    with pytest.raises(StoryrayError, match=advice):
        command(tmp_path, tiny)
