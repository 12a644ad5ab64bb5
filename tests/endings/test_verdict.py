from types import SimpleNamespace

import numpy as np
import pytest

from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.results import Conditions, Evaluation, ModelResult
from storyray.endings.evaluation.verdict import decide
from storyray.evaluation.estimates import Estimate
from storyray.systems.recipes import load_settings

DIFFICULTY = (
    np.random.default_rng(0).normal(size=400) * 5
)  # what the stories do to every model alike


def result(seed, **levels):
    noise = np.random.default_rng(seed).normal(size=400)
    closeness = levels.get("relevance", 0)  # unless a test sets the two apart
    levels = {"perplexity": 30, "closeness": closeness, "relevance": 0, "fluency": 0} | levels
    return ModelResult(
        [], {k: Estimate.mean(DIFFICULTY + noise - noise.mean() + v) for k, v in levels.items()}
    )


def entry(*overrides, seed=0, judge="a judge", kept=10, stories=(400, 400), **levels):
    run = SimpleNamespace(
        settings=load_settings("cpu", [f"seed={seed}", *overrides]),
        record={"data": {"sha256": "stories"}},
        data_rules=2,
        results={"adversarial": {"kept_step": kept}},
    )
    stages = {"mle": result(1), "adversarial": result(10 + seed + 5 * len(overrides), **levels)}
    conditions = Conditions(*stories, "a space", judge, None, 0, None)
    return run, Evaluation(conditions, result(2, fluency=-1), stages, {"mle": "one"})


def control(**levels):
    return entry("adversarial.shuffle_rewards=true", **levels)


@pytest.mark.parametrize(
    ("entries", "helped", "words"),
    [
        ([entry(relevance=0.5)], "yes", "without a control"),
        (
            [entry(relevance=0.5), control()],
            "yes",
            "lead over the shuffled-reward control is +0.50",
        ),
        ([entry(relevance=0.5), control(relevance=0.45)], "unclear", "cannot be credited"),
        ([entry(relevance=0.05, closeness=9)], "unclear", "no evidence"),
        ([entry(relevance=-0.5)], "no", "worse"),
        ([entry(relevance=0.5, fluency=-2)], "unclear", "traded fluency"),
        ([entry(relevance=0.5, fluency=-0.5)], "yes", "helped"),  # still above people's
        (
            [entry(closeness=0.5, judge=None)],
            "yes",
            "closeness to the human ending moved by +0.500",
        ),
        ([entry(kept=0)], "no", "the MLE model was kept"),
        ([entry(relevance=9, closeness=-0.5)], "no", "worse"),  # as a copier does
        ([entry(relevance=9, closeness=0)], "unclear", "no evidence"),
        ([entry(relevance=9, stories=(1, 1))], "unclear", "1 held out for test, and it takes 30"),
        ([entry(relevance=9, stories=(400, 29))], "unclear", "Too few stories to tell: 29 seen"),
        ([control(relevance=0.5)], "unclear", "This is a control"),
        ([entry(seed=n, relevance=0.5 + n / 50) for n in range(3)], "yes", "over 3 seeds"),
        ([entry(seed=n, relevance=1.5 * (n == 0)) for n in range(3)], "unclear", "no evidence"),
    ],
)
def test_the_verdict(entries, helped, words):
    (comparison,) = Comparison.group(*zip(*entries, strict=True))

    verdict = decide(comparison)

    assert verdict.helped == helped
    assert words in verdict.sentence


def test_other_set_ups_are_kept_apart_and_a_copy_is_not_another_seed():
    entries = [entry(), entry(), entry(seed=1), entry("adversarial.rollouts=3"), entry(judge=None)]
    assert [len(group.runs) for group in Comparison.group(*zip(*entries, strict=True))] == [2, 1, 1]
