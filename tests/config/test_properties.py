"""Seeded properties of the settings, over overrides that nobody chose."""

import random

import pytest

from storyray import StoryrayError
from storyray.config.loading import declared_fields, flatten, to_yaml
from storyray.systems.recipes import load_settings

VALUES = (
    *[
        "0",
        "1",
        "2",
        "8",
        "-1",
        "0.5",
        "1e-3",
        "1e400",
        ".nan",
        "0x10",
        "1_000",
        "010",
        "true",
        "no",
        "null",
        "~",
        "''",
        "'7'",
        "group",
        "words",
        "a:b",
    ],
    *("", "[1]", "{}", "{weight: 2}", "2027-01-01", "é 猫", "*a", "!!int x", "9" * 5000, "\0", "{"),
)


@pytest.mark.parametrize("recipe", ["smoke", "pretrained", "narrative"])
def test_any_overrides_give_a_plain_error_or_settings_that_survive_saving(tmp_path, recipe):
    base, accepted = load_settings(recipe), 0
    keys = [key for key, _ in declared_fields(type(base))]
    for seed in range(250):
        rng = random.Random(seed)
        chosen = [
            rng.choice([key, key, key, key.rpartition(".")[0]]) for key in rng.sample(keys, 2)
        ]
        overrides = [f"{key}={rng.choice(VALUES)}" for key in chosen[: rng.randint(1, 2)]]
        try:
            settings = load_settings(recipe, overrides)
        except StoryrayError:
            continue
        accepted += 1
        (tmp_path / "saved.yaml").write_text(to_yaml(settings), "utf-8")
        assert load_settings(tmp_path / "saved.yaml") == settings, overrides
        changed = dict(flatten(base).items() - flatten(settings).items())
        assert all(key.startswith(tuple(chosen)) for key in changed), overrides
    assert 10 < accepted < 200
