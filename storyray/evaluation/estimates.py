"""Metrics with confidence intervals and paired tests, from one jackknife pseudo-value per story."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

ALPHA = 0.05

MIN_STORIES = 30
"""The fewest stories that give a verdict. Below it the t-test is too sensitive to skew."""

Sums = NDArray[np.float64]
Limits = tuple[float, float]

UNLIMITED: Limits = (-sys.float_info.max, sys.float_info.max)  # JSON has no infinity
UNIT: Limits = (0, 1)
NON_NEGATIVE: Limits = (0, UNLIMITED[1])


@dataclass(frozen=True)
class Estimate:
    """A metric's value, with the per-story samples that give its uncertainty."""

    value: float
    stories: list[float]
    """Each story's jackknife pseudo-value. For a mean, these are simply the terms."""
    kind: Literal["share", "flips", "other"] = "other"
    """A proportion (`share`) and a paired difference of two (`flips`) have their own tests."""
    seeds: list[list[float]] = field(default_factory=list)
    """Other independent samples that add variance, such as the values of pooled seeds."""
    limits: Limits = UNLIMITED
    """The range of the metric. Its interval is clipped to this."""

    @classmethod
    def mean(cls, values: ArrayLike, limits: Limits = UNLIMITED) -> "Estimate":
        terms = np.asarray(values, float)
        return cls(float(terms.mean()), terms.tolist(), limits=limits)

    @classmethod
    def share(cls, hits: ArrayLike) -> "Estimate":
        terms = np.asarray(hits, float)
        return cls(float(terms.mean()), terms.tolist(), "share", limits=UNIT)

    @classmethod
    def of_sums(
        cls, statistic: Callable[[Sums], Any], rows: ArrayLike, limits: Limits = UNLIMITED
    ) -> "Estimate":
        """Jackknifes a statistic of the column sums of `rows`, which is [stories, K].

        `statistic` is called on the totals, [K], and on all the leave-one-out totals, [K, stories].
        """
        table = np.asarray(rows, float)
        count, totals = len(table), table.sum(0)
        value = float(statistic(totals))
        if count == 1:
            return cls(value, [value], limits=limits)
        pseudo_values = count * value - (count - 1) * statistic((totals - table).T)
        return cls(value, pseudo_values.tolist(), limits=limits)

    @classmethod
    def intercept(cls, values: Sequence[float], covariate: Sequence[float]) -> "Estimate":
        """Returns the least-squares value where `covariate` is 0, or the mean if it is constant."""

        def at_zero(sums: Sums) -> Sums:
            x, y, xx, xy = sums[1:] / np.maximum(sums[0], 1)
            variance = xx - x * x
            fitted: Sums = y - x * (xy - x * y) / np.where(variance > 1e-9, variance, np.inf)
            return fitted

        pairs = zip(covariate, values, strict=True)
        return cls.of_sums(at_zero, [(1, x, y, x * x, x * y) for x, y in pairs])

    @classmethod
    def pooled(cls, runs: Sequence["Estimate"]) -> "Estimate":
        """Averages runs on the same stories, counting the variance of both stories and seeds."""
        values = [run.value for run in runs]
        if all(run == runs[0] for run in runs):
            return runs[0]
        stories = np.mean([run.stories for run in runs], axis=0)
        return cls(float(np.mean(values)), stories.tolist(), "other", [values], runs[0].limits)

    @classmethod
    def unpaired(cls, left: Sequence[float], right: Sequence[float], limits: Limits) -> "Estimate":
        """Returns the difference of two means over different stories, for Welch's test."""
        difference = float(np.mean(left) - np.mean(right))
        limits = _difference_limits(limits, limits)
        return cls(difference, list(left), "other", [list(right)], limits)

    def scaled(self, factor: float) -> "Estimate":
        stories, *seeds = ([factor * x for x in each] for each in (self.stories, *self.seeds))
        return Estimate(factor * self.value, stories, seeds=seeds)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Subtracts story by story, so that the difficulty of each story cancels."""
        return Estimate(
            self.value - other.value,
            [left - right for left, right in zip(self.stories, other.stories, strict=True)],
            "flips" if self.kind == other.kind == "share" else "other",
            self.seeds + other.seeds,
            _difference_limits(self.limits, other.limits),
        )

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval: Wilson's for a share, else Student's. It is None for one story."""
        count = len(self.stories)
        if self.kind == "share":
            z2 = float(stats.norm.ppf(1 - ALPHA / 2)) ** 2 / count
            centre = self.value + z2 / 2
            margin = math.sqrt(z2 * self.value * (1 - self.value) + z2**2 / 4)
            low, high = (centre - margin) / (1 + z2), (centre + margin) / (1 + z2)
            return 0.0 if self.value == 0 else low, 1.0 if self.value == 1 else high
        if count == 1:
            return None
        error, dof = self._standard_error()
        margin = float(stats.t.ppf(1 - ALPHA / 2, dof)) * error
        return max(self.value - margin, self.limits[0]), min(self.value + margin, self.limits[1])

    @property
    def high(self) -> float:
        """The top of the interval, or the value itself when there is none."""
        return max(self.interval or [self.value])

    @property
    def p(self) -> float | None:
        """The two-sided p-value: McNemar's for shares, else a t-test's. One story has none."""
        if len(self.stories) == 1:
            return None
        if self.kind == "flips":
            wins, losses = (sum(sign * story > 0 for story in self.stories) for sign in (1, -1))
            return float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
        if self.value == 0:
            return 1.0
        error, dof = self._standard_error()
        if error == 0:  # all stories moved equally, so fall back on the sign test
            return 0.5 ** (len(self.stories) - 1)
        return float(2 * stats.t.sf(abs(self.value) / error, dof))

    @property
    def sign(self) -> int:
        """The sign of a difference, or 0 if the difference is not significant."""
        return 0 if (p := self.p) is None or p >= ALPHA else 1 if self.value > 0 else -1

    def bounds(self) -> dict[str, float | None]:
        return dict(zip(("low", "high"), self.interval or (None, None), strict=True))

    def as_difference(self) -> dict[str, float | None]:
        return {"difference": self.value, **self.bounds(), "p": self.p}

    def _standard_error(self) -> tuple[float, float]:
        """Returns the standard error and its Welch-Satterthwaite degrees of freedom."""
        samples = [self.stories, *self.seeds]
        variances = np.array([np.var(sample, ddof=1) / len(sample) for sample in samples])
        if not variances.any():
            return 0.0, 1.0
        dofs = np.array([len(sample) - 1 for sample in samples])
        return math.sqrt(variances.sum()), float(
            1 / ((variances / variances.sum()) ** 2 / dofs).sum()
        )


def _difference_limits(left: Limits, right: Limits) -> Limits:
    return max(left[0] - right[1], UNLIMITED[0]), min(left[1] - right[0], UNLIMITED[1])


Scores = dict[str, Estimate]


def pooled(runs: Sequence[Scores]) -> Scores:
    """Pools over seeds each metric that all the runs have."""
    shared = (key for key in runs[0] if all(key in run for run in runs))
    return {key: Estimate.pooled([run[key] for run in runs]) for key in shared}


def paired_differences(left: Scores, right: Scores) -> Scores:
    """Returns the paired difference of each metric that both sides have."""
    return {key: estimate - right[key] for key, estimate in left.items() if key in right}


def values_of(scores: Scores) -> dict[str, float]:
    return {key: estimate.value for key, estimate in scores.items()}
