import pytest

from storyray.errors import StoryrayError
from storyray.tuning.sweep import SWEEPS, load_sweep


def sweep_of(tmp_path, space, *overrides, recipe="smoke", more=""):
    (tmp_path / "mine.yaml").write_text(f"recipe: {recipe}\nspace: {{{space}}}\n{more}")
    return load_sweep(tmp_path / "mine.yaml", overrides)


@pytest.mark.parametrize("name", [path.stem for path in SWEEPS.glob("*.yaml")])
def test_every_bundled_sweep_loads_and_shares_its_pre_training(name):
    sweep = load_sweep(name)
    assert sweep.trials > 1
    assert sweep.swept_by(list(sweep.base.PHASES)[-2]) == []


def test_overrides_reach_the_sweep_or_its_recipe_and_fix_what_they_name(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: smoke\nmle.steps: 7")
    space = "adversarial: {rollouts: [1, 2, 3], kl: [0, 1e-2]}, seed: [1, 2]"
    overrides = ("seed=5", "metric=perplexity", "trial.cpus=2")

    sweep = sweep_of(
        tmp_path, space, *overrides, recipe="base.yaml", more="settings: {mle: {batch_size: 3}}"
    )

    last = sweep.settings(sweep.grid_point(sweep.trials - 1))
    assert (sweep.trials, sweep.sign, sweep.config.trial.cpus) == (6, -1, 2)
    assert (last.seed, last.mle.steps, last.mle.batch_size) == (5, 7, 3)
    assert (last.adversarial.rollouts, last.adversarial.kl) == (3, 0.01)


@pytest.mark.parametrize(
    ("space", "override", "message"),
    [
        (
            "adversarial.rolouts: [1, 2]",
            "seed=0",
            "in space: .* Did you mean 'adversarial.rollouts'",
        ),
        (
            "adversarial.rollouts: [0, 2]",
            "seed=0",
            "includes adversarial.rollouts=0:\n.* or equal to 1",
        ),
        ("adversarial.rollouts: 2", "seed=0", "needs a list of values, or a range"),
        ("adversarial.rollouts: []", "seed=0", "needs a list of values, or a range"),
        ("adversarial.rollouts: [2, 2]", "seed=0", "has a value twice"),
        ("adversarial.kl: {low: 0, high: 1}", "seed=0", "A grid needs a list"),
        ("adversarial.kl: {low: 1, high: 0}", "search=random", "low must be below high"),
        ("adversarial.kl: {low: 0, high: 1, log: true}", "search=random", "above 0 when log"),
        ("adversarial.kl: {min: 0, high: 1}", "search=random", "low Field required"),
        ("adversarial.kl: {low: -1, high: 1}", "search=optuna", "includes adversarial.kl=-1"),
        ("adversarial.rollouts: {low: 1.5, high: 4}", "search=optuna", "valid integer"),
        ("adversarial.baseline: {low: 0, high: 1}", "search=optuna", "not a number"),
        (
            "adversarial: {reward_scale: [1, 2], teacher_forcing: [0, 1]}",
            "adversarial.kl=0",
            "Adam would cancel",
        ),
        ("data.held_out: [5, 9]", "seed=0", "scored on the same stories"),
        ("seed: [1, 2]", "metric=reward", "cannot rank trials"),
        ("seed: [1, 2]", "metric=distinct_2", "cannot rank trials"),
        ("seed: [1, 2]", "metric=cloze", "cannot rank trials"),
        ("seed: [1, 2]", "budget.trails=3", "Did you mean 'budget.trials'"),
        ("seed: [1, 2]", "search=bayes", "'grid', 'random' or 'optuna'"),
        ("seed: [1, 2]", "seed=3", "Nothing is left to sweep"),
    ],
)
def test_a_typo_or_an_impossible_range_is_refused_on_loading(tmp_path, space, override, message):
    with pytest.raises(StoryrayError, match=message):
        sweep_of(tmp_path, space, override)


def test_a_reward_whose_scale_is_swept_cannot_be_the_metric():
    assert load_sweep("narrative-noise", ["metric=return"]).metric == "return"
    with pytest.raises(StoryrayError, match="changes what a return is worth"):
        load_sweep("narrative-rewards", ["metric=return"])


def test_a_setting_that_would_change_no_trial_is_not_swept(tmp_path):
    with pytest.raises(StoryrayError, match=r"adversarial\.rollouts would change no trial"):
        load_sweep("rollouts", ["adversarial.credit=group"])
    space = "{adversarial.rollouts: [2, 4], adversarial.credit: [token, group]}"
    (tmp_path / "both.yaml").write_text(f"{{recipe: pretrained, space: {space}}}")
    assert load_sweep(tmp_path / "both.yaml").trials == 4
