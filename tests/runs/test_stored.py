"""Runs that released versions wrote. They were trained on the bundled sample."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from storyray import evaluate, generate, narrate
from storyray.runs.endings import EndingRun
from storyray.runs.narrative import NarrativeRun
from tests.local import column, narrate_locally, train_locally

STORED = sorted(Path(__file__).parent.glob("format-*"))


def test_the_current_format_has_a_stored_run(tiny):
    assert f"format-{tiny.record['format']}" in [path.name for path in STORED]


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

    figures = evaluate(run.path)

    assert figures["mle"]["perplexity"] == pytest.approx(run.results["mle"]["perplexity"], rel=1e-4)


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
