import pytest

from storyray.config.loading import declared_fields, to_yaml
from storyray.errors import StoryrayError
from storyray.systems.recipes import SYSTEMS, bundled_recipes, load_settings


@pytest.mark.parametrize("name", bundled_recipes())
def test_every_bundled_recipe_loads_and_survives_saving(tmp_path, name):
    settings = load_settings(name)
    (tmp_path / "saved.yaml").write_text(to_yaml(settings))
    assert load_settings(tmp_path / "saved.yaml") == settings


def test_the_paper_recipe_has_none_of_the_additions():
    paper = load_settings("paper")

    assert paper.tokenizer.kind == "words"
    assert paper.decoding.beams > 1
    assert not any(
        [paper.generator.attention, paper.generator.copying, paper.discriminator.mismatched]
    )
    assert not any(
        [paper.adversarial.kl, paper.adversarial.teacher_forcing, paper.mle.every_sentence]
    )


def test_overrides_beat_the_file_which_beats_what_it_extends(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: smoke\nmle: {steps: 7}\nadversarial.rollouts: 3\nlogging:\n"
    )

    settings = load_settings(
        tmp_path / "mine.yaml", ["adversarial.rollouts=5", "adversarial.kl=1e-2"]
    )

    assert (settings.mle.steps, settings.mle.batch_size) == (
        7,
        load_settings("smoke").mle.batch_size,
    )
    assert (settings.adversarial.rollouts, settings.adversarial.kl) == (5, 0.01)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adversarial.rolouts=4", "Did you mean 'adversarial.rollouts'"),
        ("max_lag=1", "Did you mean 'adversarial.max_lag'"),
        ("steps=1", "'mle.steps' or 'discriminator.steps' or 'adversarial.steps'"),
        ("SEED=1", "Did you mean 'seed'"),
        ("mle=3", "'mle' is a section"),
        ("seed", "key=value"),
        ("adversarial.rollouts=0", "adversarial.rollouts=0: .* greater than or equal to 1"),
        ("mle.learning_rate=.nan", "finite"),
        ("mle.learning_rate=true", "mle.learning_rate=True: .* number"),
        ("tokenizer.kind=letters", "'subwords' or 'words'"),
        ("adversarial.reward_scale=2", "Adam would cancel it"),
        ("resources.trainers.count=33", "adversarial.batch_size must be at least"),
        ("resources.samplers.cpus=1.5", "make cpus whole"),
    ],
)
def test_a_bad_override_is_refused_with_its_cure(override, message):
    with pytest.raises(StoryrayError, match=message):
        load_settings("paper", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "mle:\n  stepz: 3",
            "mine.yaml: There is no setting 'mle.stepz'. Did you mean 'mle.steps'",
        ),
        ("mle: {steps: 1}\nmle: {batch_size: 2}", "line 2: .*'mle' is set twice"),
        ("mle: [", "not valid YAML"),
        ("- seed", "not a recipe"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: smok", "Did you mean 'smoke'"),
        ("seed: !!python/name:os.getcwd", "not valid YAML"),
        ("#" * 70_000, "too large"),
        ("seed: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("seed: 2027-13-45", "Put it in quotes"),
        ("system: &a [*a]", "aliases expand too far"),
        (
            "system: [&a0 [1, 1]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(60)) + "]",
            "aliases expand too far",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_recipe_is_refused(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(StoryrayError, match=message):
        load_settings(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mle.steps=3", "belongs to the endings system"),
        ("reward.oder=1", "Did you mean 'reward.order'"),
        ("reward.order=1", "need skipgram.whole_story"),
        ("system=poems", "no system 'poems'"),
    ],
)
def test_a_narrative_recipe_has_settings_of_its_own(override, message):
    with pytest.raises(StoryrayError, match=message):
        load_settings("narrative-paper", [override])


@pytest.mark.parametrize("system", SYSTEMS.values())
def test_every_setting_has_a_meaning(system):
    assert [key for key, field in declared_fields(system) if not field.description] == []


def test_null_takes_a_reward_away():
    assert list(load_settings("happy", ["rewards.mood=null"]).rewards) == ["discriminator"]
    with pytest.raises(StoryrayError, match="no such reward to take away"):
        load_settings("happy", ["rewards.mod=null"])


def test_a_setting_that_others_leave_idle_is_pointed_out(caplog):
    load_settings("paper", ["adversarial.rollouts=4"])
    assert not caplog.text
    load_settings("pretrained", ["adversarial={rollouts: 4}"])
    assert "adversarial.rollouts has no effect, since adversarial.credit is beams" in caplog.text
