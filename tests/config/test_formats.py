"""A command means in format 1 what it meant in the release that wrote that format."""

import hashlib
import json
import shutil
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import storyray
from storyray import StoryrayError
from storyray.config.formats import earlier_values
from storyray.config.loading import as_declared, declared_fields, flatten
from storyray.config.rewards import EndingReward
from storyray.endings.run import EndingRun
from storyray.endings.settings import DiscriminatorSettings, EndingSettings
from storyray.runs.lock import LOCK
from storyray.systems import recipes
from storyray.systems.local_training import train_in_process
from storyray.systems.recipes import SYSTEMS, load_settings
from storyray.tuning import sweep as sweeps
from storyray.tuning import trial
from storyray.tuning.sweep import SweepSettings, load_sweep
from tests.cli.test_main import heavy_imports

DATA = Path(storyray.__file__).parent / "config" / "format-1"
STORED = Path(__file__).parents[1] / "runs" / "format-1"
RELEASED = {
    "defaults": "b63ed27554c3",
    "recipes": {
        "cpu": "69e309bf700e",
        "demo": "a8af40314973",
        "gpu": "bd0de8430e97",
        "happy": "207819b99bb0",
        "narrative": "3d0dfa16ce81",
        "narrative-paper": "86e2b4e04bd1",
        "paper": "f68e2b2c1325",
        "pretrained": "1706f1fd52fc",
        "pretrained-gpu": "43858b423500",
        "smoke": "ed1e8e9b2afe",
    },
    "sweeps": {
        "learning-rates": "973978f379c9",
        "narrative-ddpg": "b339c2f6bae1",
        "narrative-noise": "bb8249ff80d1",
        "narrative-rewards": "1e1719bdd2a8",
        "reward-scale": "7d31894f5ea3",
        "rollouts": "2af752ce73ed",
        "smoke": "9fa1fa80c7e6",
        "steps": "99f34dbba535",
    },
}
"""Digests of the settings that the release itself gave each of its recipes and sweeps."""

BEGAN_WITH = (
    "precision=float32",
    "data.max_stories=60",
    "tokenizer.size=400",
    "generator={embedding: 12, hidden: 12}",
    "mle={steps: 150, batch_size: 16, sampled_tokens: 20}",
    "discriminator={hidden: 8, steps: 4, batch_size: 7}",
    "adversarial={steps: 2, batch_size: 5, kl: 0.1, check_every: 3}",
)
"""The overrides of `smoke` that give the stored run."""
LACKED = "discriminator.encoder_rate"
"""The stored run has no such key, so it stands in for a setting that is added later."""


def digest(flat, *kinds):
    defaults = yaml.safe_load((DATA / "defaults.yaml").read_text())
    released = {"space"}.union(*(defaults[kind] for kind in kinds))
    flat = {key: value for key, value in flat.items() if as_declared(key) in released}
    text = json.dumps(json.loads(json.dumps(flat), parse_int=float), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@pytest.mark.parametrize(("kind", "cls"), [*SYSTEMS.items(), ("sweep", SweepSettings)])
def test_every_setting_has_a_value_in_format_1(kind, cls):
    missing = dict(declared_fields(cls)).keys() - earlier_values(kind, 1).keys()

    assert not missing, f"Give each its value under `{kind}` in {DATA / 'added.yaml'}."


def test_the_defaults_recipes_and_sweeps_of_format_1_are_the_released_ones():
    defaults = digest(flatten(recipes.merge([], 1)), "endings")
    found = {"defaults": defaults, "recipes": {}, "sweeps": {}}
    for name in RELEASED["recipes"]:
        settings = load_settings(name, run_format=1)
        found["recipes"][name] = digest(flatten(settings), settings.system)
    for name in RELEASED["sweeps"]:
        sweep = load_sweep(name, run_format=1)
        space = [
            [key, each if isinstance(each, list) else dict(each)]
            for key, each in sweep.space.items()
        ]
        flat = flatten(sweep.base) | flatten(sweep.config) | {"space": space}
        found["sweeps"][name] = digest(flat, sweep.base.system, "sweep")

    assert found == RELEASED


@pytest.fixture
def changed(tmp_path, monkeypatch):
    """Changes two defaults, the `smoke` recipe and the `smoke` sweep, as a later version might."""
    (folder := tmp_path / "recipes").mkdir()
    smoke = yaml.safe_load((DATA / "recipes" / "smoke.yaml").read_text())
    smoke["adversarial"]["rollouts"] = 3
    for name in ("smoke", "later"):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(smoke))
    monkeypatch.setattr(recipes, "RECIPES", folder)
    (folder := tmp_path / "sweeps").mkdir()
    (folder / "smoke.yaml").write_text("{recipe: smoke, space: {adversarial.g_steps: [1, 2]}}")
    monkeypatch.setattr(sweeps, "SWEEPS", folder)

    def rebuild():
        for cls in (DiscriminatorSettings, EndingReward, EndingSettings):
            cls.model_rebuild(force=True)

    with monkeypatch.context() as patch:
        patch.setattr(DiscriminatorSettings.model_fields["encoder_rate"], "default", 0.5)
        patch.setattr(DiscriminatorSettings.model_fields["dropout"], "default", 0.2)
        patch.setattr(EndingReward.model_fields["weight"], "default", 2.0)
        rebuild()
        yield
    rebuild()


@pytest.fixture
def train(changed, monkeypatch):
    """`storyray.train` on the sample with the stored run's overrides, in this process."""
    monkeypatch.setattr("storyray.distributed.session.connect", lambda *_: nullcontext())
    monkeypatch.setattr(
        import_module("storyray.api.train"), "trainer_for", lambda _: train_in_process
    )
    return lambda recipe, out, *more, data="sample", **options: storyray.train(
        recipe, data, out, [*BEGAN_WITH, *more], **options
    )


@pytest.fixture
def old(tmp_path):
    return EndingRun.open(shutil.copytree(STORED / "run", tmp_path / "old"))


@pytest.fixture
def untrained(old):
    """A format-1 run that was stopped before its first checkpoint."""
    for name in ("checkpoints", "models"):
        shutil.rmtree(old.path / name)
    for file in (old.results_file, old.metrics.file):
        file.unlink()
    (old.path / LOCK).touch()
    return old


def marks(settings):
    """The values that `changed` changes: of a new setting, of an old one, and in the recipe."""
    return flatten(settings)[LACKED], settings.discriminator.dropout, settings.adversarial.rollouts


BEFORE, TODAY = (0.1, 0.1, 2), (0.5, 0.2, 3)


def test_the_same_command_resumes_and_extends_a_run(train, old):
    assert marks(old.settings) == BEFORE

    for steps in (2, 3, 3):
        train("smoke", old.path, f"adversarial.steps={steps}")

        assert old.results["adversarial"]["steps"] == steps
        assert (old.record["format"], marks(old.settings)) == (1, BEFORE)


@pytest.mark.parametrize(
    "text",
    ["extends: smoke", (DATA / "recipes" / "smoke.yaml").read_text()],
    ids=["extends", "whole"],
)
def test_a_users_recipe_resumes_a_run(train, old, tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)

    assert marks(train(tmp_path / "mine.yaml", old.path).settings) == BEFORE


def test_a_command_that_differs_is_refused(train, old):
    with pytest.raises(StoryrayError, match=r"other settings:\n  seed=0 there, 1 here\nUse"):
        train("smoke", old.path, "seed=1")
    with pytest.raises(StoryrayError, match=r"adversarial\.rollouts=2 there, 3 here"):
        train("later", old.path)


def test_a_misspelt_setting_is_refused_before_torch_is_imported(old):
    imported, done = heavy_imports("train", "smoke", "--data=sample", "--out", old.path, "sed=1")

    assert imported == []
    assert "There is no setting 'sed'" in done.stderr


@pytest.mark.parametrize(
    ("recipe", "more", "data", "expected"),
    [
        ("smoke", [], "sample", (1, BEFORE)),
        ("smoke", ["seed=1"], "sample", (2, TODAY)),
        ("later", [], "sample", (2, TODAY)),
        ("smoke", [], STORED / "endings.txt", (2, TODAY)),
    ],
)
def test_an_untrained_run_resumes_as_it_began_or_is_replaced_by_a_new_one(
    train, untrained, monkeypatch, recipe, more, data, expected
):
    monkeypatch.setattr(
        import_module("storyray.api.train"), "trainer_for", lambda _: lambda *_: None
    )

    run = train(recipe, untrained.path, *more, data=data)

    assert (run.record["format"], marks(run.settings)) == expected


def test_a_new_run_reuses_only_the_phases_that_agree_with_todays_settings(train, old, tmp_path):
    run = train("smoke", tmp_path / "new", "discriminator.dropout=0.1", reuse=old.path)

    assert marks(run.settings) == (0.5, 0.1, 3)
    assert run.results["mle"] == old.results["mle"]
    assert run.results["discriminator"] != old.results["discriminator"]


def test_stored_settings_keep_their_meaning_as_a_recipe_and_in_an_export(
    changed, old, store, tmp_path
):
    export = EndingRun.open(storyray.export(old.path, tmp_path / "export"))
    elsewhere = shutil.copy(old.path / "settings.yaml", tmp_path)

    assert marks(export.settings) == marks(load_settings(old.path / "settings.yaml")) == BEFORE
    assert flatten(load_settings(store / "best.yaml"))[LACKED] == 0.1
    assert flatten(load_settings(elsewhere))[LACKED] == 0.5


def test_a_format_2_run_takes_todays_default_for_a_key_that_it_lacks(changed, old):
    (old.path / "run.json").write_text(json.dumps(old.record | {"format": 2}))

    assert marks(old.settings) == (0.5, 0.1, 2)


@pytest.mark.parametrize(("run_format", "weight"), [(1, 1), (2, 2)])
def test_a_users_reward_has_its_formats_defaults(changed, tmp_path, run_format, weight):
    (file := tmp_path / "sweep.yaml").write_text(
        "{recipe: smoke, space: {rewards.swept.function: ['a:b', 'a:c']}}"
    )

    sweep = load_sweep(file, ["rewards.z.function=a:z", "rewards.a.function=a:a"], run_format)

    rewards = sweep.settings(sweep.grid_point(0)).rewards
    assert list(rewards) == ["discriminator", "z", "a", "swept"]
    assert {reward.weight for reward in rewards.values()} == {weight}


@pytest.fixture
def store(tmp_path):
    """A format-1 sweep that has run one of its two trials, and has no trace of `LACKED`."""
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    for file in (*folder.rglob("*.yaml"), folder / "sweep.json"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if "encoder_rate" not in line))
    return folder


@pytest.fixture
def tune(changed, monkeypatch):
    """`storyray.tune` with the stored sweep's file. It trains trial 1, in this process."""

    def search(sweep, store, *_):
        trial.run_trial(sweep, store, "cpu", {"number": 1, "values": sweep.grid_point(1)})

    monkeypatch.setattr(trial.tune, "report", lambda message: None)
    monkeypatch.setattr(import_module("storyray.api.tune"), "_train_and_search", search)
    return lambda out, *more: storyray.tune(
        STORED / "sweep.yaml", STORED / "endings.txt", out, more
    )


def test_the_same_command_extends_a_sweep_with_its_own_values(tune, store):
    with pytest.raises(StoryrayError, match=r"another sweep:\n  seed=0 there, 1 here\nUse"):
        tune(store, "seed=1")

    tune(store)

    shared, new = (EndingRun.open(store / name) for name in ("shared/discriminator", "trials/001"))
    assert marks(new.settings) == BEFORE
    assert new.results["discriminator"] == shared.results["discriminator"]
    assert "adversarial" in new.results
    assert marks(tune(store, "budget.trials=1").sweep.base) == BEFORE


@pytest.mark.parametrize(("more", "expected"), [([], (1, 0.1)), (["seed=1"], (2, 0.5))])
def test_an_untrained_sweep_resumes_as_it_began_or_is_replaced_by_a_new_one(
    tune, store, monkeypatch, more, expected
):
    for name in ("shared", "trials"):
        shutil.rmtree(store / name)
    (store / LOCK).touch()
    monkeypatch.setattr(trial, "run_trial", lambda *_: None)

    with pytest.raises(StoryrayError, match="No trial finished"):
        tune(store, *more)

    record = json.loads((store / "sweep.json").read_text())
    assert (record["format"], record["sweep"][LACKED]) == expected


def test_a_bundled_sweep_is_its_formats_own(changed):
    assert list(load_sweep("smoke").space) == ["adversarial.g_steps"]
    assert marks((sweep := load_sweep("smoke", run_format=1)).base) == BEFORE
    assert list(sweep.space) == ["adversarial.rollouts", "adversarial.learning_rate"]
