import math

import pytest

from storyray.tuning.pretraining import shared_phases
from storyray.tuning.result import SweepResult
from storyray.tuning.search import suggest
from storyray.tuning.store import Score, Trial
from tests.tuning.test_sweep import sweep_of

RATE = "adversarial.learning_rate"
SPACE = f"{RATE}: {{low: 1e-6, high: 1, log: true}}, adversarial.rollouts: {{low: 1, high: 4}}"


def searched(sweep, count):
    """Perplexity is lowest at a rate of 0.01, and a rate above 0.3 fails."""
    trials = []
    for number in range(count):
        values = suggest(sweep, number, trials)
        score = Score(1, 1, abs(math.log10(values[RATE]) + 2), None)
        failed = values[RATE] > 0.3
        trials.append(
            Trial(number, values, "failed")
            if failed
            else Trial(number, values, "finished", kept=score)
        )
    return trials


def test_optuna_closes_in_where_random_search_does_not_and_both_repeat(tmp_path):
    misses = {}
    for search in ("random", "optuna"):
        sweep = sweep_of(tmp_path, SPACE, f"search={search}", "metric=perplexity")
        trials = searched(sweep, 100)
        misses[search] = sum(abs(math.log10(t.values[RATE]) + 2) for t in trials[20:])

        assert searched(sweep, 12) == trials[:12]
        assert {repr(trial.values["adversarial.rollouts"]) for trial in trials} == set("1234")
    assert misses["optuna"] < 0.8 * misses["random"]


@pytest.mark.parametrize(
    ("keys", "shared"),
    [
        (["adversarial.rollouts"], ["discriminator"]),
        (["adversarial.temperature"], ["mle"]),
        (["discriminator.hidden", "adversarial.rollouts"], ["mle", "discriminator"]),
        (["mle.steps"], []),
        (["seed", "adversarial.rollouts"], ["discriminator"]),
    ],
)
def test_a_phase_is_shared_where_trials_differ_after_it(tmp_path, keys, shared):
    assert shared_phases(sweep_of(tmp_path, ", ".join(f"{key}: [1, 2]" for key in keys))) == shared


def test_a_stopped_trial_never_outranks_a_finished_one_and_noise_is_named(tmp_path):
    def score(value):
        return Score(5, 10, value, 0.02)

    trials = [
        Trial(0, {"seed": 1}, "failed", [score(0.9)]),
        Trial(1, {"seed": 1}, "stopped", [score(0.8)]),
        Trial(2, {"seed": 1}, "finished", kept=score(0.2)),
        Trial(3, {"seed": 2}, "finished", kept=score(0.5)),
        Trial(4, {"seed": 2}, "finished", kept=score(0.49)),
    ]
    result = SweepResult(sweep_of(tmp_path, "seed: [1, 2]"), trials, tmp_path)

    assert [row[1] for row in result.table()[1:]] == ["3", "4", "2", "1", "0"]
    assert result.headline.endswith("within its 95% interval: 1 of 2.")
    assert result.effects()[1:] == [["seed", "1", "2", "0.5"], ["seed", "2", "2", "0.495"]]


def test_the_pretrained_model_competes_and_few_stories_name_no_winner(tmp_path):
    def result(kept, stories=100):
        start, worse = Score(0, 9, 0.3, 0.02, stories), Score(9, 9, 0.1, 0.02, stories)
        trials = [
            Trial(0, {"seed": 1}, "finished", kept=Score(9, 9, kept, 0.02, stories), start=start),
            Trial(1, {"seed": 2}, "reverted", [worse], kept=start, start=start),
        ]
        return SweepResult(sweep_of(tmp_path, "seed: [1, 2]"), trials, tmp_path)

    assert [result(kept).best.number for kept in (0.4, 0.2)] == [0, 1]
    assert result(0.4).headline.startswith("Trial 0 is best")
    assert result(0.2).headline.startswith("No trial beat the pre-trained model, whose closeness")
    assert result(0.4, stories=1).headline.endswith("1 held out for validation, and it takes 30.")


def test_a_collapsed_model_is_below_every_sound_one_whatever_its_score(tmp_path):
    start = Score(0, 9, 0.3, None)
    collapsed, sound = Score(9, 9, 0.9, None, sound=False), Score(9, 9, 0.2, None)
    trials = [
        Trial(number, {"seed": 1}, "reverted", [last], kept=start, start=start)
        for number, last in enumerate([collapsed, sound])
    ]

    assert SweepResult(sweep_of(tmp_path, "seed: [1, 2]"), trials, tmp_path).best.number == 1
    assert all(collapsed.objective(sign) < sound.objective(sign) for sign in (1, -1))
