"""A folder with no work in it takes any command, and one with work loses nothing."""

import shutil

import pytest

from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.systems.opening import open_for_training
from storyray.systems.recipes import load_settings
from storyray.systems.runs import RUNS
from storyray.tuning.store import SweepStore, Trial
from storyray.tuning.sweep import load_sweep
from tests.local import TINY, TINY_NARRATIVE


def start(out, *overrides, recipe="smoke", data="sample", source=None):
    settings = load_settings(recipe, [*(TINY if recipe == "smoke" else TINY_NARRATIVE), *overrides])
    with open_for_training(run := RUNS[settings.system].at(out), settings, data, source):
        return run


def start_sweep(out, *overrides):
    with (store := SweepStore(out)).open_for_training(
        load_sweep("smoke", [*TINY, *overrides]), "sample"
    ):
        return store


def contents(folder):
    files = filter(lambda file: file.is_file(), folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_an_untrained_folder_takes_other_settings_data_systems_and_commands(tmp_path):
    (other := tmp_path / "other.txt").write_text("".join(f"Day {n}. It ends.\n" for n in range(9)))
    mine = {"notes.txt": b"mine", "data/mine.csv": b"mine too"}
    start(out := tmp_path / "run")
    for name, content in mine.items():
        (out / name).write_bytes(content)

    assert start(out, "generator.hidden=20").settings.generator.hidden == 20
    assert start(out, "generator.hidden=20", data=other).record["data"]["stories"] == 9
    start_sweep(out)
    assert not (out / "run.json").exists()
    start_sweep(out, "seed=1").record(Trial(0, {}, "failed"))
    start(out / "shared" / "discriminator")
    start(out, recipe="narrative")

    assert contents(out).keys() == {
        *mine,
        *contents(start(tmp_path / "fresh", recipe="narrative").path),
    }
    assert mine.items() <= contents(out).items()


def test_the_same_command_resumes_an_untrained_run(tmp_path):
    assert start(tmp_path).record == start(tmp_path, "resources.samplers.count=2").record


@pytest.mark.parametrize(
    "file",
    [
        "checkpoints/mle-0000001.safetensors",
        "models/mle/generator.safetensors",
        "data/stories.jsonl",
    ],
    ids=["a checkpoint", "a model", "a file of the user's that would be overwritten"],
)
def test_a_folder_with_something_to_lose_is_refused(tmp_path, file):
    start(tmp_path)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("precious")
    before = contents(tmp_path)

    with pytest.raises(StoryrayError, match="is a run of the endings system"):
        start(tmp_path, recipe="narrative")
    with pytest.raises(StoryrayError, match="not a sweep and is not empty"):
        start_sweep(tmp_path)
    assert contents(tmp_path) == before


def test_a_corrected_command_that_is_wrong_too_deletes_nothing(tmp_path):
    before = contents(start(tmp_path).path)

    with pytest.raises(StoryrayError, match="no such file"):
        start(tmp_path, "seed=1", data=tmp_path / "missing.txt")
    assert contents(tmp_path) == before


def test_what_from_copied_is_replaced_only_while_another_copy_exists(tiny, tmp_path):
    original = EndingRun.at(shutil.copytree(tiny.path, tmp_path / "original"))
    start(out := tmp_path / "run")

    assert list(start(out, source=original).results) == ["mle", "discriminator"]
    assert list(start(out).results) == ["mle", "discriminator"]
    assert list(start(out, "discriminator.steps=9", source=original).results) == ["mle"]
    with pytest.raises(StoryrayError, match="other settings"):
        start(out, "seed=1", source=EndingRun.at(out))
    shutil.rmtree(original.path)
    with pytest.raises(StoryrayError, match="other settings"):
        start(out, "seed=1")
    assert list(start(out, "discriminator.steps=9", source=original).results) == ["mle"]
    assert start(out, "seed=1", source=tiny).settings.seed == 1


def test_a_sweep_with_a_trained_run_or_a_scored_trial_is_refused(tiny, tmp_path):
    store = start_sweep(tmp_path)
    shared = shutil.copytree(tiny.path, tmp_path / "shared" / "discriminator")
    with pytest.raises(StoryrayError, match="holds another sweep"):
        start_sweep(tmp_path, "seed=1")

    shutil.rmtree(shared)
    store.record(Trial(0, {}, "stopped"))
    with pytest.raises(StoryrayError, match="not a run and is not empty"):
        start(tmp_path)
