"""Runs that released versions wrote. All but the sweep were trained on the bundled sample."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from storyray import StoryrayError, evaluate, generate, narrate
from storyray.endings.evaluation.evaluator import Options, evaluate_runs
from storyray.endings.run import EndingRun
from storyray.narrative.run import NarrativeRun
from storyray.systems.opening import open_for_training
from storyray.tuning import trial
from storyray.tuning.store import SweepStore
from storyray.tuning.sweep import load_sweep
from storyray.tuning.tuner import trials_left
from tests.local import column, narrate_locally, train_locally

STORED = sorted(Path(__file__).parent.glob("format-*"))
FORMAT_1 = Path(__file__).parent / "format-1"
RELEASED_FORMATS = (1,)
ENDINGS = FORMAT_1 / "endings.txt"
"""What the stored sweep read: three endings to each context, and a story with inch marks."""


def test_each_released_format_has_stored_runs():
    assert [path.name for path in STORED] == [f"format-{number}" for number in RELEASED_FORMATS]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_still_writes_its_endings(stored):
    for stage, expected in json.loads((stored / "expected.json").read_text()).items():
        (done,) = map(asdict, generate(stored / "run", [expected["context"]], stage=stage))

        assert done["endings"] == [pytest.approx(expected["endings"][0], abs=1e-3)]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_still_resumes(stored, tmp_path):
    run = EndingRun.open(shutil.copytree(stored / "run", tmp_path / "run"))
    rewards, more = column(run, "adversarial", "reward"), run.settings.adversarial.steps + 1

    train_locally(run.path, f"adversarial.steps={more}", recipe=stored / "run" / "settings.yaml")

    assert column(run, "adversarial", "reward")[:-1] == rewards
    assert run.checkpoints.latest("adversarial").tensors["generator.optimizer.0.step"] == more


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_is_still_evaluated(stored, tmp_path):
    run = EndingRun.open(shutil.copytree(stored / "run", tmp_path / "run"))

    metrics = evaluate(run.path)

    assert metrics["mle"]["perplexity"] == pytest.approx(run.results["mle"]["perplexity"], rel=1e-4)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_narrative_run_still_tells_resumes_and_is_evaluated(stored, tmp_path):
    run = NarrativeRun.open(shutil.copytree(stored / "narrative", tmp_path / "run"))
    returns, more = column(run, "ddpg", "return"), run.settings.ddpg.steps + 1

    for method, expected in json.loads((stored / "narrated.json").read_text()).items():
        assert narrate(run.path, 2, method=method, start="A new day began.") == expected
    assert evaluate(run.path, stories=20)["people"]["source"] == 1

    narrate_locally(run.path, f"ddpg.steps={more}", recipe=stored / "narrative" / "settings.yaml")
    assert column(run, "ddpg", "return")[:-1] == returns
    assert run.checkpoints.latest("ddpg").tensors["student.rounds"] == more


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_stored_adapters_and_their_export_still_write_and_the_run_resumes(
    stored, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(stored / "pretrained", tmp_path / "work"))  # beside its base
    expected, run = json.loads(Path("expected.json").read_text()), EndingRun.open("run")
    more = run.settings.adversarial.steps + 1

    for folder in ("run", "export"):
        (done,) = map(asdict, generate(folder, [expected["context"]]))
        assert done["endings"] == [pytest.approx(expected["endings"][0], abs=1e-3)]

    train_locally(run.path, f"adversarial.steps={more}", recipe="run/settings.yaml")
    tensors = run.checkpoints.latest("adversarial").tensors
    assert tensors["generator.optimizer.0.step"] == more
    assert tensors["discriminator.optimizer.0.step"] == more


@pytest.fixture
def store(tmp_path):
    """A format-1 sweep that has run the first of its two trials."""
    return SweepStore(shutil.copytree(FORMAT_1 / "sweep", tmp_path / "sweep"))


def released_sweep():
    return load_sweep(FORMAT_1 / "sweep.yaml", run_format=1)


def test_a_format_1_run_resumes_with_its_own_reading_and_split(store):
    run = EndingRun.open(store.run_of(0))

    with open_for_training(run, run.settings, ENDINGS, None) as splits:
        assert splits.test.stories == run.held_out("test")
        assert splits.validation.stories == run.held_out("validation")
        assert len(splits.train) == 55
    train_locally(run.path, "adversarial.steps=3", recipe=run.path / "settings.yaml", data=ENDINGS)

    assert run.results["adversarial"]["steps"] == 3
    assert (run.record["format"], run.data_rules, run.metric_version) == (1, 1, 1)


def test_a_run_from_a_format_1_run_inherits_its_split_and_not_its_metric(store, tmp_path):
    old = EndingRun.open(store.run_of(0))
    alike = {"recipe": old.path / "settings.yaml", "data": ENDINGS}

    run = train_locally(tmp_path / "run", "seed=1", source=old, **alike)

    assert (run.record["format"], run.data_rules, run.metric_version) == (2, 1, 2)
    assert run.held_out("test") == old.held_out("test")


def test_runs_with_different_splits_are_never_seeds_or_measured_on_one_test_set(store, tmp_path):
    old = EndingRun.open(store.run_of(0))
    recipe = old.path / "settings.yaml"
    new = train_locally(tmp_path / "run", "seed=1", recipe=recipe, data=store.stories)
    assert new.record["data"]["sha256"] == old.record["data"]["sha256"]

    with pytest.raises(StoryrayError, match="differ in their split"):
        evaluate(old.path, new.path)
    evaluations = evaluate_runs([old, new], Options(temperatures=()))
    assert [each.conditions.test_stories for each in evaluations] == [3, 4]
    refusal = pytest.raises(StoryrayError, match="hold out different stories")
    with refusal, store.open_for_training(released_sweep(), ENDINGS, new):
        pass


def test_a_format_1_sweep_extends_with_its_own_split_and_metric(store, monkeypatch):
    sweep, reports = released_sweep(), []
    monkeypatch.setattr(trial.tune, "report", reports.append)

    with store.open_for_training(sweep, ENDINGS):
        assert trials_left(sweep, store) == [1]
        trial.run_trial(sweep, store, "cpu", {"number": 1, "values": sweep.grid_point(1)})

    old, new = (EndingRun.open(store.run_of(number)) for number in (0, 1))
    assert "kept" in reports[-1], reports[-1]
    assert json.loads((store.folder / "sweep.json").read_text())["format"] == 1
    assert (store.versions.metric_version, new.metric_version, new.data_rules) == (1, 1, 1)
    assert new.held_out("validation") == old.held_out("validation")


@pytest.mark.parametrize(("reusing", "rules"), [(False, 2), (True, 1)])
def test_a_new_sweep_has_the_data_rules_of_the_run_it_reuses(store, tmp_path, reusing, rules):
    source = EndingRun.open(store.run_of(0)) if reusing else None
    new = SweepStore(tmp_path / "new")

    with new.open_for_training(released_sweep(), ENDINGS, source):
        assert (new.versions.data_rules, new.versions.metric_version) == (rules, 2)
