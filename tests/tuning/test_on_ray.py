"""Real sweeps. These tests share one private Ray."""

import logging
import signal

import pytest
import ray
import torch

import storyray as api
from storyray.distributed.session import connect
from storyray.endings.run import EndingRun
from storyray.models.hardware import using_threads
from storyray.narrative.run import NarrativeRun
from storyray.systems.recipes import load_settings
from storyray.tuning.store import SweepStore
from storyray.tuning.tuner import trials_left
from tests.cluster.hosts import wait_for
from tests.distributed.test_on_ray import kill_child
from tests.local import TINY, TINY_NARRATIVE, column, train_locally, weights

pytestmark = pytest.mark.ray

LEARNING = (*TINY_NARRATIVE, "ddpg.actor_learning_rate=0.02")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect("local"):
        yield


def sweep(tmp_path, text, *overrides, **options):
    (tmp_path / "mine.yaml").write_text(text)
    return api.tune(tmp_path / "mine.yaml", "sample", tmp_path / "out", overrides, **options)


def all_is_freed():
    groups = ray.util.placement_group_table().values()
    idle = ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]
    return idle and all(group["state"] == "REMOVED" for group in groups)


def test_asha_stops_a_trial_one_fails_and_best_yaml_trains_the_winner(tmp_path, tiny, capfd):
    """Trials run one at a time, so that the order of their scores is known."""
    text = """
        recipe: smoke
        metric: perplexity
        space: {adversarial.learning_rate: [0.001, 0.5, 1.0e+30]}
        asha: {grace: 0.25}
    """
    cores = int(ray.cluster_resources()["CPU"])
    overrides = (*TINY, "adversarial.steps=9", "trial.gpus=0", f"trial.cpus={cores}")

    result = sweep(tmp_path, text, *overrides, reuse=tiny.path)

    assert [(t.number, t.status) for t in result.ranked] == [
        (0, "finished"),
        (1, "stopped"),
        (2, "failed"),
    ]
    assert [(score.step, score.sound) for score in result.trials[1].curve] == [(3, False)]
    assert capfd.readouterr() == ("", "")
    wait_for(all_is_freed, 30)
    best = tmp_path / "out" / "best.yaml"
    with using_threads(cores):  # as the trial had, since Adam magnifies a difference in rounding
        again = train_locally(tmp_path / "again", recipe=best, source=tiny)
    trial = EndingRun.open(tmp_path / "out" / "trials" / "000")
    torch.testing.assert_close(weights(trial), weights(again), atol=1e-4, rtol=0)
    assert result.best.kept.value in column(trial, "adversarial", "validation/perplexity")
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert (result.headline in page, page.count("<img"), "<summary>Trial 2" in page) == (
        True,
        2,
        True,
    )

    assert trials_left(result.sweep, SweepStore(result.folder)) == [2]
    with pytest.raises(api.StoryrayError, match="not a run and is not empty"):
        train_locally(result.folder)
    with pytest.raises(api.StoryrayError, match="not a sweep and is not empty"):
        api.tune("smoke", "sample", again.path)
    with pytest.raises(api.StoryrayError, match="seed=0 there, 1 here"):
        sweep(tmp_path, text, *overrides, "seed=1")


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_trains_each_shared_phase_once(tmp_path, caplog):
    class InjectFaults(logging.Handler):
        def emit(self, record):
            if "Trial 0 is at step 2" in record.getMessage() and not done:
                done.append(kill_child("ImplicitFunc"))
            if "Trial 3 is at step 2" in record.getMessage():
                signal.raise_signal(signal.SIGINT)

    text = """
        recipe: narrative
        space: {skipgram.dropout: [0, 0.5], ddpg.tau: [0.1, 0.2]}
        asha: {grace: 1}
    """
    logger, handler, done = logging.getLogger("storyray"), InjectFaults(), []
    caplog.set_level("INFO")
    logger.addHandler(handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sweep(tmp_path, text, *LEARNING)
    finally:
        logger.removeHandler(handler)
    wait_for(all_is_freed, 30)
    caplog.clear()

    result = sweep(tmp_path, text, *LEARNING)

    assert "Trial 3 resumes" in caplog.text
    assert "Trial 0" not in caplog.text
    assert [trial.status in ("finished", "reverted") for trial in result.trials] == [True] * 4
    assert sweep(tmp_path, text, *LEARNING).trials == result.trials
    runs = [NarrativeRun.open(tmp_path / "out" / "trials" / f"00{n}") for n in range(4)]
    # These are equal only where the phase was trained once.
    seconds = [run.results["skipgram"]["seconds"] for run in runs]
    assert seconds[0] == seconds[1] != seconds[2] == seconds[3]
    assert load_settings(tmp_path / "out" / "best.yaml") == runs[result.best.number].settings


@pytest.mark.slow
def test_a_sweep_says_when_no_trial_beat_the_model_that_it_began_with(tmp_path, tiny):
    text = "{recipe: smoke, metric: perplexity, space: {adversarial.learning_rate: [0.3]}}"

    result = sweep(tmp_path, text, *TINY, "adversarial.keep=best", reuse=tiny.path)

    assert [trial.status for trial in result.trials] == ["reverted"]
    assert result.headline.startswith("No trial beat the pre-trained model")


@pytest.mark.slow
@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_rewards_weight_is_swept_and_that_reward_ranks_the_trials(tmp_path, tiny, search):
    text = """
        recipe: smoke
        settings: {rewards.short.function: "tests.rewards.functions:brevity_from_a_file"}
        metric: reward/short
        space: {rewards.short.weight: {low: 0.1, high: 10, log: true}}
        budget: {trials: 2}
        asha: {grace: 1}
    """
    result = sweep(tmp_path, text, *TINY, f"search={search}", reuse=tiny.path)

    tried = [trial.values["rewards.short.weight"] for trial in result.trials]
    runs = [EndingRun.open(tmp_path / "out" / "trials" / f"00{n}") for n in range(2)]
    assert [run.settings.rewards["short"].weight for run in runs] == tried
    assert not torch.equal(*map(weights, runs))
    scores = column(runs[result.best.number], "adversarial", "validation/reward/short")
    assert result.best.kept.value in scores


@pytest.mark.slow
def test_a_sweep_stops_when_its_minutes_are_spent_and_goes_on_later(tmp_path, tiny, caplog):
    text = "{recipe: smoke, space: {adversarial.rollouts: [1, 2, 3]}, asha: {grace: 1}}"
    with pytest.raises(api.StoryrayError, match="No trial finished"):
        sweep(tmp_path, text, *TINY, "budget.minutes=0.01", reuse=tiny.path)
    assert "is spent with 3 trials left" in caplog.text

    result = sweep(tmp_path, text, *TINY, reuse=tiny.path)

    assert [trial.status for trial in result.trials] == ["finished"] * 3


def test_a_trial_that_can_never_fit_is_refused_before_any_training(tmp_path):
    with pytest.raises(api.StoryrayError, match=r"Lower trial\.cpus"):
        api.tune("smoke", "sample", tmp_path, [*TINY, "trial.cpus=4096"])
    assert not list(tmp_path.glob("shared/*/checkpoints/*"))


@pytest.mark.slow
def test_the_doctor_passes_this_machine_and_names_storage_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    report = api.doctor(tmp_path / "file")

    verdicts = {check["check"]: check["ok"] for check in report["checks"]}
    assert verdicts == dict.fromkeys(["versions", "cuda", "rollout", "all-reduce"], True) | {
        "storage": False
    }
    assert not report["ok"]
