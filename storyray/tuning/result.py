"""A sweep's result: its trials in rank order, and the effect of each setting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from storyray.evaluation.estimates import MIN_STORIES
from storyray.evaluation.tables import Rows
from storyray.storage import StoragePath
from storyray.tuning.store import Score, Trial
from storyray.tuning.sweep import Range, Sweep, format_value, format_values

_TIERS = {"finished": 0, "reverted": 0, "stopped": 1, "unfinished": 2, "failed": 3}


@dataclass(frozen=True)
class SweepResult:
    sweep: Sweep
    trials: Sequence[Trial]
    folder: StoragePath

    @cached_property
    def ranked(self) -> list[Trial]:
        """Trials that ran to the end come first, ranked by the model that each kept.

        Ties, as between trials that kept their starting model, go by the last validation score.
        """

        def rank(trial: Trial) -> tuple[float, ...]:
            scores = (trial.score, trial.curve[-1] if trial.curve else None)
            losses = (-each.objective(self.sweep.sign) if each else math.inf for each in scores)
            return _TIERS[trial.status], *losses

        return sorted(self.trials, key=rank)

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked if trial.kept), None)

    @property
    def scored(self) -> list[tuple[Trial, Score]]:
        """The trials that ended with a score."""
        return [(t, t.score) for t in self.ranked if t.score and t.status != "unfinished"]

    @property
    def headline(self) -> str:
        if self.best is None or (top := self.best.kept) is None:
            return "No trial finished with a trained model."
        metric, sign, values = self.sweep.metric, self.sweep.sign, format_values(self.best.values)
        verdict = f"Trial {self.best.number} is best, with {metric} {top.value:.4g}: {values}."
        start = max((sign * t.start.value for t in self.trials if t.start), default=-math.inf)
        if sign * top.value <= start:
            verdict = (
                f"No trial beat the pre-trained model, whose {metric} is {sign * start:.4g}. "
                f"Trial {self.best.number} comes first, with {top.value:.4g}: {values}."
            )
        if top.stories is not None and top.stories < MIN_STORIES:
            return (
                f"{verdict} Too few stories to tell the trials apart: {top.stories} held out for "
                f"validation, and it takes {MIN_STORIES}."
            )
        others = [trial.kept for trial in self.ranked if trial.kept][1:]
        if top.margin is None or not others:
            return verdict
        near = sum(abs(top.value - other.value) <= top.margin for other in others)
        return f"{verdict} Other finished trials within its 95% interval: {near} of {len(others)}."

    def table(self) -> Rows:
        """Returns the ranking, with a header row."""
        space = self.sweep.space
        rows = [["rank", "trial", *space, self.sweep.metric, "step", "seconds", "status"]]
        for rank, trial in enumerate(self.ranked, start=1):
            values, cells = (format_value(trial.values[key]) for key in space), ["", "", ""]
            if score := trial.score:
                margin = "" if score.margin is None else f" ± {score.margin:.2g}"
                cells = [f"{score.value:.4g}{margin}", str(score.step), f"{trial.seconds:.0f}"]
            rows.append([str(rank), str(trial.number), *values, *cells, trial.status])
        return rows

    def effects(self) -> Rows:
        """Returns the mean score at each value of a list, and in each half of a range's trials."""
        rows = [["setting", "value", "trials", f"mean {self.sweep.metric}"]]
        for key, options in self.sweep.space.items():
            points = [(trial.values[key], score.value) for trial, score in self.scored]
            if isinstance(options, Range):
                points.sort()
                halves = filter(None, (points[: len(points) // 2], points[len(points) // 2 :]))
                groups = {f"{format_value(h[0][0])} to {format_value(h[-1][0])}": h for h in halves}
            else:
                groups = {format_value(o): [p for p in points if p[0] == o] for o in options}
            rows += [
                [key, name, str(len(group)), f"{fmean(score for _, score in group):.4g}"]
                for name, group in groups.items()
                if group
            ]
        return rows

    def as_json(self) -> dict[str, Any]:
        trials = [
            {
                "trial": trial.number,
                "status": trial.status,
                "settings": trial.values,
                "score": trial.score and trial.score.value,
                "margin": trial.score and trial.score.margin,
                "seconds": trial.seconds,
                "error": trial.error,
            }
            for trial in self.ranked
        ]
        best = self.best and self.best.number
        return {"metric": self.sweep.metric, "best": best, "trials": trials}
