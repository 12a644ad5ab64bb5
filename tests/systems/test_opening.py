import json
import shutil

import pytest

from storyray import load
from storyray.data.preparation import load_stories
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.systems.opening import open_for_training
from storyray.systems.recipes import load_settings
from tests.local import TINY, train_locally


def start(run, *overrides, data="sample", source=None):
    with open_for_training(run, load_settings("smoke", [*TINY, *overrides]), data, source):
        return run.unfinished_phases()


def contents(run):
    return {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}


def test_a_run_holds_all_that_is_needed_to_understand_it(tiny):
    record = tiny.record

    assert (record["format"], tiny.data_rules, tiny.metric_version) == (2, 2, 2)
    assert {"storyray", "python", "torch", "ray"} <= record["versions"].keys()
    assert (record["data"]["stories"], len(record["data"]["sha256"])) == (200, 64)
    assert tiny.settings == load_settings("smoke", TINY)
    assert list(tiny.results) == ["mle", "discriminator", "adversarial"]
    assert len(tiny.held_out("test")) == 10
    assert tiny.models.load_policy("mle").banned.bool().equal(tiny.tokenizer.banned)


@pytest.mark.parametrize("override", ["seed=3", "adversarial.rollouts=5", "adversarial.steps=3"])
def test_other_settings_are_refused_with_the_difference(tiny, override):
    before = contents(tiny)
    key, value = override.split("=")

    with pytest.raises(StoryrayError, match=rf"{key}=\d+ there, {value} here"):
        start(tiny, override)
    assert contents(tiny) == before


def test_other_stories_are_refused_for_resuming_and_for_reuse(tiny, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("".join(f"Story {n} began. It ended.\n" for n in range(9)))

    with pytest.raises(StoryrayError, match="other stories: 200 from sample, against 9"):
        start(tiny, data=other)
    with pytest.raises(StoryrayError, match="other stories"):
        start(EndingRun.at(tmp_path / "new"), data=other, source=tiny)
    assert not (tmp_path / "new").exists()


def test_pretraining_with_other_settings_is_not_reused(tiny, tmp_path):
    with pytest.raises(StoryrayError, match=r"generator\.hidden=16 there, 20 here"):
        start(EndingRun.at(tmp_path), "generator.hidden=20", source=tiny)


def test_resources_may_change_between_resumes(tmp_path):
    run = EndingRun.at(tmp_path)
    start(run, "data.max_ending_tokens=null")

    assert len(start(run, "data.max_ending_tokens=null", "resources.samplers.count=3")) == 3
    assert run.settings.resources.samplers.count == 3
    assert 10 < run.settings.data.max_ending_tokens < 30  # fitted to the stories


def test_a_mistyped_number_of_steps_can_be_taken_back(tmp_path):
    run = train_locally(tmp_path, *TINY)

    assert start(run, "adversarial.steps=4000") == ["adversarial"]
    assert start(run) == []


def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path):
    (tmp_path / "settings.yaml").write_text("mine")

    with pytest.raises(StoryrayError, match="not a run and is not empty"):
        start(EndingRun.at(tmp_path))
    assert contents(EndingRun.at(tmp_path)) == {tmp_path / "settings.yaml": b"mine"}


def test_what_a_dead_start_took_from_another_run_is_not_built_on(tiny, tmp_path):
    start(run := EndingRun.at(tmp_path), source=tiny)
    (tmp_path / "run.json").unlink()  # which is written last

    assert start(run, "generator.hidden=20") == ["mle", "discriminator", "adversarial"]
    assert (run.models.finished_stages(), run.metrics.rows()) == ([], [])


def test_a_trained_run_that_lost_its_record_is_left_alone(tiny, tmp_path):
    run = EndingRun.at(shutil.copytree(tiny.path, tmp_path / "run"))
    (run.path / "run.json").unlink()

    with pytest.raises(StoryrayError, match="not a run and is not empty"):
        start(run)


def test_guidance_cannot_change_once_it_has_chosen_among_models(tiny, caplog):
    assert start(tiny, "decoding.beams=5") == []
    assert "A finished run keeps its decoding" in caplog.text
    with pytest.raises(StoryrayError, match=r"decoding\.guidance=.* there, 3.0 here"):
        start(tiny, "decoding.guidance=3", "adversarial.steps=9")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", '{"version": "1', "tokenizer.json is missing or damaged"),
        ("settings.yaml", "extends: memory://other.yaml", "no setting 'extends'"),
    ],
)
def test_a_damaged_or_foreign_file_in_a_run_is_named(tiny, tmp_path, file, content, message):
    (shutil.copytree(tiny.path, tmp_path / "run") / file).write_text(content)

    with pytest.raises(StoryrayError, match=message):
        load(tmp_path / "run")


def test_a_run_in_use_is_refused(tmp_path):
    run = EndingRun.at(tmp_path)
    with (
        open_for_training(run, load_settings("smoke", TINY), "sample", None),
        pytest.raises(StoryrayError, match="Another process"),
    ):
        start(run)


def test_a_run_that_appears_while_the_data_is_read_is_left_alone(tiny, tmp_path, monkeypatch):
    def load_slowly(*arguments):
        shutil.copytree(tiny.path, tmp_path / "run")
        return load_stories(*arguments)

    monkeypatch.setattr("storyray.systems.opening.load_stories", load_slowly)

    with pytest.raises(StoryrayError, match="Another process"):
        start(run := EndingRun.at(tmp_path / "run"), "seed=3", "adversarial.steps=99")
    assert run.settings == tiny.settings


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(StoryrayError, match="Upgrade storyray"):
        EndingRun.open(tmp_path)


def test_a_password_in_the_datas_uri_is_not_saved(tmp_path):
    import fsspec

    uri = "memory://me:secret@host/stories.txt?signature=secret"
    with fsspec.open(uri, "w") as file:
        file.write("".join(f"Story {n} began. It ended.\n" for n in range(9)))

    start(run := EndingRun.at(tmp_path), data=uri)

    assert run.record["data"]["source"] == "memory://host/stories.txt"
