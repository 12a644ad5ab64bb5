import numpy as np
import pytest
from scipy import stats

from storyray.endings.evaluation.text_metrics import bleu
from storyray.evaluation.estimates import Estimate

RNG = np.random.default_rng


@pytest.mark.parametrize(("hits", "count"), [(0, 3), (1171, 1871), (7, 7)])
def test_a_share_has_wilsons_interval(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert Estimate.share(np.arange(count) < hits).interval == pytest.approx(tuple(expected))


def test_a_difference_of_means_is_a_paired_t_test():
    hard = RNG(0).normal(size=40) * 10
    ours, theirs = hard + RNG(1).normal(0.4, size=40), hard

    difference = Estimate.mean(ours) - Estimate.mean(theirs)

    expected = stats.ttest_rel(ours, theirs)
    assert difference.p == pytest.approx(expected.pvalue)
    assert difference.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_a_difference_of_shares_is_mcnemars_test():
    ours, theirs = [1] * 6 + [0] + [1] * 50, [0] * 6 + [1] + [1] * 50
    assert (Estimate.share(ours) - Estimate.share(theirs)).p == pytest.approx(2 * (1 + 7) / 2**7)


def test_the_interval_of_a_perplexity_covers_the_truth_95_times_in_100():
    rng, covered = RNG(0), []
    for _ in range(600):
        words = rng.integers(4, 20, 200)
        losses = rng.gamma(words, 3.0)  # 3 for each word
        estimate = Estimate.of_sums(lambda sums: np.exp(sums[0] / sums[1]), np.c_[losses, words])
        covered.append(estimate.interval[0] < np.exp(3) < estimate.interval[1])
    assert 0.92 < np.mean(covered) < 0.98


def test_seeds_that_disagree_widen_a_pooled_interval():
    stories = RNG(0).normal(size=2000)
    agreeing, scattered = (
        Estimate.pooled([Estimate.mean(stories - stories.mean() + gain) for gain in gains])
        for gains in ((0.29, 0.3, 0.31), (-0.3, 0.3, 0.9))
    )

    assert agreeing.value == pytest.approx(scattered.value)
    assert agreeing.p < 0.001
    assert scattered.p > 0.2


def test_the_interval_of_pooled_shares_stays_between_0_and_1():
    pooled = Estimate.pooled([Estimate.share(np.arange(50) < hits) for hits in (0, 1)])
    assert pooled.interval[0] == 0 < pooled.value < pooled.interval[1] < 1


def test_an_interval_stays_in_the_range_of_its_figure():
    low, high = (Estimate.mean(values, limits=(0, 3)) for values in ([0, 0, 3], [3, 3, 0]))

    assert (low.interval, (low - high).interval) == ((0, 3), (-3, 3))
    assert Estimate.unpaired([1, 5], [1, 5], (1, 5)).interval == (-4, 4)
    assert bleu(["a b c d", "x", "y"], ["a b c d", "e", "f"]).interval == (0, 1)


def test_no_difference_and_too_few_stories_are_never_significant():
    same, one, two = (Estimate.mean(values) for values in ([1, 2, 3], [5], [5, 5]))

    assert [(same - same).p, one.p, two.p] == [1, None, 0.5]
    assert one.bounds() == {"low": None, "high": None}


def test_an_intercept_is_that_of_least_squares_with_about_its_error():
    x = RNG(0).normal(-2, 3, 300)
    y = 1 - 0.5 * x + RNG(1).normal(size=300)

    found, expected = Estimate.intercept(y, x), stats.linregress(x, y)

    assert found.value == pytest.approx(expected.intercept)
    assert found.high - found.value == pytest.approx(1.97 * expected.intercept_stderr, rel=0.15)
    assert Estimate.intercept(y, [2] * 300).interval == pytest.approx(Estimate.mean(y).interval)
