"""Figures with their uncertainty, in a form that pairs: a jackknife pseudo-value a story."""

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
    value: float
    stories: list[float]
    """Pseudo-values, whose mean varies as `value` does. For a mean they are its terms."""
    kind: Literal["share", "flips", "other"] = "other"
    """A share of stories, and the difference of two shares (`flips`), have exact methods."""
    seeds: list[list[float]] = field(default_factory=list)
    """Further samples that it varies with: the values of each set of runs pooled into it."""
    limits: Limits = UNLIMITED
    """The range of values that the figure can take. Its interval stays inside."""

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
        """A function of the sums of `rows` [stories, K], which it is given as [K, ...]."""
        table = np.asarray(rows, float)
        count, totals = len(table), table.sum(0)
        value = float(statistic(totals))
        if count == 1:
            return cls(value, [value], limits=limits)
        pseudo_values = count * value - (count - 1) * statistic((totals - table).T)
        return cls(value, pseudo_values.tolist(), limits=limits)

    @classmethod
    def pooled(cls, runs: Sequence["Estimate"]) -> "Estimate":
        """The mean of runs on the same stories. It is as uncertain as both stories and seeds."""
        values = [run.value for run in runs]
        if all(run == runs[0] for run in runs):
            return runs[0]
        stories = np.mean([run.stories for run in runs], axis=0)
        return cls(float(np.mean(values)), stories.tolist(), "other", [values], runs[0].limits)

    @classmethod
    def unpaired(cls, ours: Sequence[float], theirs: Sequence[float], limits: Limits) -> "Estimate":
        """The difference of two means over different stories, for Welch's test."""
        difference = float(np.mean(ours) - np.mean(theirs))
        return cls(difference, list(ours), "other", [list(theirs)], _of_difference(limits, limits))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Story by story, so that what makes a story hard for both cancels."""
        return Estimate(
            self.value - other.value,
            [ours - theirs for ours, theirs in zip(self.stories, other.stories, strict=True)],
            "flips" if self.kind == other.kind == "share" else "other",
            self.seeds + other.seeds,
            _of_difference(self.limits, other.limits),
        )

    @property
    def interval(self) -> tuple[float, float] | None:
        """95%: Wilson's for a share, and otherwise Student's. One story gives none."""
        count = len(self.stories)
        if self.kind == "share":
            z2 = float(stats.norm.ppf(1 - ALPHA / 2)) ** 2 / count
            centre = self.value + z2 / 2
            reach = math.sqrt(z2 * self.value * (1 - self.value) + z2**2 / 4)
            low, high = (centre - reach) / (1 + z2), (centre + reach) / (1 + z2)
            return 0.0 if self.value == 0 else low, 1.0 if self.value == 1 else high
        if count == 1:
            return None
        error, freedom = self._error()
        reach = float(stats.t.ppf(1 - ALPHA / 2, freedom)) * error
        return max(self.value - reach, self.limits[0]), min(self.value + reach, self.limits[1])

    @property
    def high(self) -> float:
        """The top of the interval, or the value itself when there is none."""
        return max(self.interval or [self.value])

    @property
    def p(self) -> float | None:
        """The two-sided p-value against 0: McNemar's for shares, and otherwise a paired t-test's.

        One story gives none.
        """
        if len(self.stories) == 1:
            return None
        wins, losses = (sum(sign * story > 0 for story in self.stories) for sign in (1, -1))
        if self.kind == "flips":
            return float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
        if self.value == 0:
            return 1.0
        error, freedom = self._error()
        if error == 0:  # every story moved alike, and all that is known is which way
            return 0.5 ** (len(self.stories) - 1)
        return float(2 * stats.t.sf(abs(self.value) / error, freedom))

    @property
    def sign(self) -> int:
        """Of a difference, or 0 when it is not significant."""
        return 0 if (p := self.p) is None or p >= ALPHA else 1 if self.value > 0 else -1

    def bounds(self) -> dict[str, float | None]:
        return dict(zip(("low", "high"), self.interval or (None, None), strict=True))

    def as_difference(self) -> dict[str, float | None]:
        return {"difference": self.value, **self.bounds(), "p": self.p}

    def _error(self) -> tuple[float, float]:
        """The standard error, and its degrees of freedom by Welch and Satterthwaite."""
        samples = [self.stories, *self.seeds]
        parts = np.array([np.var(sample, ddof=1) / len(sample) for sample in samples])
        if not parts.any():
            return 0.0, 1.0
        freedoms = np.array([len(sample) - 1 for sample in samples])
        return math.sqrt(parts.sum()), float(1 / ((parts / parts.sum()) ** 2 / freedoms).sum())


def _of_difference(ours: Limits, theirs: Limits) -> Limits:
    return max(ours[0] - theirs[1], UNLIMITED[0]), min(ours[1] - theirs[0], UNLIMITED[1])


Scores = dict[str, Estimate]


def pooled(runs: Sequence[Scores]) -> Scores:
    shared = (key for key in runs[0] if all(key in run for run in runs))
    return {key: Estimate.pooled([run[key] for run in runs]) for key in shared}


def less(ours: Scores, theirs: Scores) -> Scores:
    return {key: estimate - theirs[key] for key, estimate in ours.items() if key in theirs}


def values_of(scores: Scores) -> dict[str, float]:
    return {key: estimate.value for key, estimate in scores.items()}
