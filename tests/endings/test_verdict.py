from types import SimpleNamespace

import numpy as np
import pytest

from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.results import Conditions, Evaluation, ModelResult
from storyray.endings.evaluation.verdict import decide
from storyray.evaluation.estimates import Estimate
from storyray.systems.recipes import load_settings

STORIES = 400
DIFFICULTY = np.random.default_rng(0).normal(size=STORIES) * 5  # the same for every model
CONTROL = "adversarial.shuffle_rewards=true"
NO_JUDGE = "It takes a judge (--judge) or a study to say whether readers gain."


def result(seed, judged=True, words=10, stock=0, per_word=0, coherence=0, closeness=0):
    """Endings of about `words` words, of which a share is one `stock` ending.

    The judge gives `per_word` for each word, besides its `coherence`.
    """
    rng = np.random.default_rng(seed)
    lengths = np.round(words + rng.uniform(-3, 3, STORIES)).astype(int)
    endings = [
        " ".join(f"w{0 if story < stock * STORIES else story}x{n}" for n in range(length))
        for story, length in enumerate(lengths)
    ]
    levels = {"perplexity": 30, "closeness": closeness}
    if judged:
        levels["coherence"] = coherence + per_word * (lengths - 10)
    noise = rng.normal(size=STORIES)
    scores = {k: Estimate.mean(DIFFICULTY + noise - noise.mean() + v) for k, v in levels.items()}
    return ModelResult(endings, scores)


def entry(*overrides, seed=0, judge="a judge", kept=10, stories=(400, 400), reward=0, **levels):
    """`reward` is how far the reward `own` moved, if the overrides name it. Its margin is 0.1."""
    own = {"_before": 1, "": 1 + reward, "_high": 1.1 + reward}
    run = SimpleNamespace(
        settings=load_settings("cpu", [f"seed={seed}", "adversarial.closeness=0", *overrides]),
        record={"data": {"sha256": "stories"}},
        data_rules=2,
        results={"adversarial": {"kept_step": kept} | {f"reward/own{k}": own[k] for k in own}},
    )
    shared = {"judged": levels.pop("judged", bool(judge)), "per_word": levels.pop("per_word", 0)}
    after = result(10 + seed + 5 * len(overrides), **shared, **levels)
    stages = {"mle": result(1, **shared), "adversarial": after}
    conditions = Conditions(*stories, "a space", judge, None, 0, None)
    return run, Evaluation(conditions, result(2, **shared), stages, {"mle": "one"})


def rewarded(weight=1, judge=None, **levels):
    return entry(f"rewards.own={{function: 'my:taste', weight: {weight}}}", judge=judge, **levels)


def compare(entries):
    (comparison,) = Comparison.group(*zip(*entries, strict=True))
    return comparison


@pytest.mark.parametrize(
    ("entries", "helped", "words"),
    [
        ([entry(coherence=0.5)], "yes", "without a control"),
        ([entry(coherence=0.5, closeness=-9)], "yes", "helped: coherence moved by +0.50"),
        ([entry(coherence=0.05, closeness=9)], "unclear", "no evidence"),
        ([entry(coherence=-0.5, closeness=9)], "no", "made the endings worse"),
        ([rewarded(judge="a judge", reward=9, coherence=-0.5)], "no", "worse"),
        ([entry(coherence=0.5), entry(CONTROL)], "yes", "shuffled-reward control is +0.50"),
        ([entry(coherence=0.5), entry(CONTROL, coherence=0.45)], "unclear", "cannot be credited"),
        ([entry(CONTROL, coherence=0.5)], "unclear", "This is a control"),
        ([entry(kept=0)], "no", "the MLE model was kept"),
        ([entry(coherence=9, stories=(1, 1))], "unclear", "1 held out for test, and it takes 30"),
        ([entry(coherence=9, stories=(400, 29))], "unclear", "Too few stories to tell: 29 seen"),
        ([entry(seed=n, coherence=0.5 + n / 50) for n in range(3)], "yes", "over 3 seeds"),
        ([entry(seed=n, coherence=1.5 * (n == 0)) for n in range(3)], "unclear", "no evidence"),
    ],
)
def test_with_a_judge_its_coherence_decides(entries, helped, words):
    verdict = decide(compare(entries))

    assert verdict.helped == helped
    assert words in verdict.sentence
    assert NO_JUDGE not in verdict.sentence


@pytest.mark.parametrize(
    ("entries", "helped", "words"),
    [
        ([entry(judge=None, closeness=0.5)], "yes", "more like the human ones: closeness to"),
        ([entry(judge=None, closeness=-0.5)], "no", "less like the human ones"),
        ([entry(judge=None)], "unclear", "no evidence"),
        ([entry("adversarial.closeness=1", judge=None, closeness=9)], "unclear", "rewarded for"),
        ([entry(judge=None, closeness=0.5, stories=(400, 2))], "yes", "more like"),
        ([entry(judged=False, closeness=0.5)], "yes", "more like"),  # as format 1 saved it
        (
            [entry(judge=None, closeness=0.5), entry(CONTROL, judge=None, closeness=0.45)],
            "unclear",
            "cannot be credited",
        ),
        ([rewarded(reward=0.5, closeness=-0.5)], "unclear", "improved the run's own reward, 'own'"),
        ([rewarded(reward=0.5)], "unclear", "nothing else confirms"),
        ([rewarded(reward=0.5, closeness=0.5)], "yes", "more like"),
        ([rewarded(weight=-1, reward=-0.5, closeness=-0.5)], "unclear", "own reward"),
        ([rewarded(weight=-1, reward=0.5, closeness=-0.5)], "no", "less like"),
        ([rewarded(weight=0, reward=0.5, closeness=-0.5)], "no", "less like"),
        ([rewarded(reward=0.12, closeness=-0.5)], "no", "less like"),  # within the noise
    ],
)
def test_with_no_judge_the_verdict_says_that_it_rests_on_closeness(entries, helped, words):
    verdict = decide(compare(entries))

    assert verdict.helped == helped
    assert words in verdict.sentence
    assert "rests on closeness" in verdict.sentence
    assert verdict.sentence.endswith(NO_JUDGE)


@pytest.mark.parametrize(
    ("entries", "shortcuts"),
    [
        ([entry(coherence=1, stock=0.3)], ["blandness"]),
        ([entry(coherence=1, stock=0.11)], []),  # under 0.9, but within the noise
        ([entry(coherence=1, words=7)], ["brevity"]),
        ([entry(coherence=1, words=7, stock=0.5)], ["blandness", "brevity"]),
        ([entry(words=8.5, per_word=-1)], ["brevity"]),  # the whole gain is from length
        ([entry(words=8.5, per_word=-1, coherence=0.5)], []),
        ([entry(words=12, per_word=1)], []),  # longer endings are no shortcut
        ([entry(coherence=1, stock=0.3), entry(CONTROL)], ["blandness"]),
        ([entry(seed=n, coherence=1, stock=0.3) for n in range(2)], ["blandness"]),
        ([entry(judge=None, closeness=1, stock=0.3)], ["blandness"]),
        ([rewarded(reward=1, closeness=-1, words=7)], ["brevity"]),
    ],
)
def test_a_gain_that_a_shortcut_bought_is_called_that_and_is_no_yes(entries, shortcuts):
    verdict = decide(compare(entries))

    assert [word for word in ("blandness", "brevity") if word in verdict.sentence] == shortcuts
    assert verdict.helped == ("unclear" if shortcuts else "yes")


def test_the_gain_at_equal_length_leaves_out_what_length_earned():
    gains = compare([entry(words=8, per_word=-1, coherence=0.5)]).gains["adversarial"]
    low, high = gains["coherence_at_equal_length"].interval

    assert 0.2 < low < 0.5 < high < 0.8 < 2 < gains["coherence"].value


def test_a_control_that_was_saved_without_coherence_leaves_closeness_to_decide():
    entries = [entry(coherence=-9, closeness=0.5), entry(CONTROL, judged=False)]

    assert decide(compare(entries)).helped == "yes"


def test_other_set_ups_are_kept_apart_and_a_copy_is_not_another_seed():
    entries = [entry(), entry(), entry(seed=1), entry("adversarial.rollouts=3"), entry(judge=None)]
    assert [len(group.runs) for group in Comparison.group(*zip(*entries, strict=True))] == [2, 1, 1]
