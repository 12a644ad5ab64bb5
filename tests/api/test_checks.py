"""What can never work is refused before Ray starts, and leaves the folder free."""

import errno

import pytest
import ray
import torch

import storyray as api
from storyray.config.limits import check_limits
from storyray.config.loading import stored_settings, to_yaml
from storyray.distributed.cluster import preflight
from storyray.endings.settings import EndingSettings
from storyray.errors import StoryrayError
from storyray.systems.recipes import load_settings
from storyray.systems.replacing import is_free
from tests.local import TINY


@pytest.fixture(autouse=True)
def laptop(monkeypatch):
    """16 GB of memory and no GPU, on which Ray must not be started."""
    monkeypatch.setattr(preflight, "get_system_memory", lambda: 16e9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("smoke mle.batch_size=100000000", "mle.batch_size=100000000 is too large"),
        ("smoke adversarial.batch_size=100000000", "The limit is 65536"),
        ("smoke resources.samplers.count=100000", "samplers.count=100000 is too large"),
        ("smoke resources.trainers.threads=100000", "threads=100000 is too large"),
        ("smoke resources.scorers.count=100", "102 processes .* Lower resources.scorers.count"),
        ("smoke resources.trainers.gpus=1", "Lower resources.trainers.gpus"),
        ("smoke resources.samplers.cpus=4096", "Lower resources.samplers.cpus"),
        ("smoke adversarial.rollouts=4096 adversarial.batch_size=8192", "The rollouts of one step"),
        ("narrative resources.runners=100000", "100000 runners"),
        ("narrative resources.runners=100 ddpg.episodes=100", "Lower resources.runners"),
        ("narrative-paper ddpg.replay=10000000", "44 GB of memory, .* 16 GB. Lower ddpg.replay"),
    ],
)
def test_train_refuses_what_can_never_fit(tmp_path, command, message):
    recipe, *overrides = command.split()

    with pytest.raises(StoryrayError, match=message):
        api.train(recipe, "sample", tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("recipe: smoke, space: {adversarial.batch_size: [8, 100000000]}", "is too large"),
        ("recipe: smoke, space: {seed: [0, 1]}, trial: {gpus: 1}", "Lower trial.cpus or"),
        ("recipe: narrative-paper, space: {ddpg.replay: [9, 10000000]}", "Lower ddpg.replay"),
        (
            "recipe: smoke, settings: {rewards.a.function: 'tests.rewards.functions:brevity'}, "
            "space: {rewards.a.function: ['tests.rewards.functions:brevity', 'missing:one']}",
            "missing:one",
        ),
    ],
)
def test_tune_refuses_a_space_with_a_point_that_can_never_work(tmp_path, sweep, message):
    (tmp_path / "sweep.yaml").write_text(f"{{{sweep}}}")

    with pytest.raises(StoryrayError, match=message):
        api.tune(tmp_path / "sweep.yaml", "sample", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_tune_refuses_pretraining_that_does_not_match(tmp_path, tiny):
    with pytest.raises(StoryrayError, match="pre-trained with other settings"):
        api.tune("smoke", "sample", tmp_path, [*TINY, "generator.hidden=20"], reuse=tiny.path)
    assert is_free(tmp_path)


def test_more_trainers_than_stories_are_refused(tmp_path):
    overrides = [*TINY, "data.max_stories=3", "resources.trainers.count=2"]
    with pytest.raises(StoryrayError, match="fewer stories than trainers"):
        api.train("smoke", "sample", tmp_path, overrides)
    assert is_free(tmp_path)


def test_a_run_that_trained_with_a_setting_above_its_limit_opens_and_resumes(tmp_path):
    settings = load_settings("smoke", ["mle.batch_size=100000000"])
    (tmp_path / "settings.yaml").write_text(to_yaml(settings))

    check_limits(
        stored := stored_settings(EndingSettings, tmp_path / "settings.yaml"), has_trained=True
    )
    assert stored == settings


@pytest.mark.parametrize(
    ("command", "last_step"),
    [
        (api.create_study, "storyray.endings.evaluation.study_sheets.save_key"),
        (api.export, "storyray.api.export.model_card"),
        (lambda run, out: api.workspace(out), "shutil.copy"),
    ],
    ids=["study create", "export", "workspace"],
)
def test_a_command_that_fails_leaves_its_folder_free(
    tiny, tmp_path, monkeypatch, command, last_step
):
    def fill_the_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(last_step, fill_the_disk)
        with pytest.raises(StoryrayError, match="No space left"):
            command(tiny.path, tmp_path)

    assert list(tmp_path.iterdir()) == []
    assert command(tiny.path, tmp_path).exists()


@pytest.mark.parametrize("key", ["generator.pretrained", "discriminator.encoder"])
def test_train_and_every_point_of_a_sweep_have_their_models_checked(tmp_path, key):
    (model := tmp_path / "unusable").mkdir()
    (tmp_path / "sweep.yaml").write_text(f"{{recipe: smoke, space: {{{key}: [null, {model}]}}}}")

    with pytest.raises(StoryrayError, match=r"unusable"):
        api.train("smoke", "sample", tmp_path / "out", [f"{key}={model}"])
    with pytest.raises(StoryrayError, match=r"unusable"):
        api.tune(tmp_path / "sweep.yaml", "sample", tmp_path / "out")
    assert not (tmp_path / "out").exists()
