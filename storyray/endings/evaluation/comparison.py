"""Pools the seeds of one set-up, and compares its stages with each other and with its controls."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

from storyray.endings.evaluation.results import Conditions, Evaluation, ModelResult
from storyray.endings.evaluation.text_metrics import length
from storyray.endings.run import EndingRun
from storyray.evaluation.estimates import Estimate, Scores, paired_differences, pooled, values_of
from storyray.evaluation.run_group import RunGroup

_CLOZE = "cloze/"


class Comparison(RunGroup[EndingRun, Evaluation]):
    """One set-up's results, in the columns people, untuned, mle, adversarial and control."""

    @staticmethod
    def role(run: EndingRun, evaluation: Evaluation) -> str:
        """Returns the column of a run's last stage: `mle`, `adversarial` or `control`."""
        if "adversarial" not in evaluation.stages:
            return "mle"
        return "control" if run.settings.adversarial.shuffle_rewards else "adversarial"

    @property
    def conditions(self) -> Conditions:
        return self.evaluations[0].conditions

    @property
    def is_judged(self) -> bool:
        """Whether every run has a coherence. A format-1 evaluation has none, even with a judge."""
        return all("coherence" in evaluation.people.scores for evaluation in self.evaluations)

    def with_role(self, *roles: str) -> list[tuple[EndingRun, Evaluation]]:
        pairs = zip(self.runs, self.evaluations, strict=True)
        return [pair for pair in pairs if self.role(*pair) in roles]

    @cached_property
    def results(self) -> dict[str, list[ModelResult]]:
        """The results of the different models in each column that has any."""
        evaluations = self.evaluations
        columns = {
            "people": [evaluations[0].people],
            "untuned": [e.untuned for e in evaluations if e.untuned][:1],
            "mle": list({e.models["mle"]: e.stages["mle"] for e in evaluations}.values()),
        }
        for role in ("adversarial", "control"):
            columns[role] = [e.stages["adversarial"] for _, e in self.with_role(role)]
        return {name: results for name, results in columns.items() if results}

    @cached_property
    def scores(self) -> dict[str, Scores]:
        return {name: pooled([r.scores for r in results]) for name, results in self.results.items()}

    @cached_property
    def gains(self) -> dict[str, Scores]:
        """Paired differences: `adversarial` and `control` minus their MLE, and `over_control`."""
        gains = {}
        for role in ("adversarial", "control"):
            if seeds := [evaluation.stages for _, evaluation in self.with_role(role)]:
                gains[role] = pooled([_gains(s["mle"], s["adversarial"]) for s in seeds])
        if len(gains) == 2:
            gains["over_control"] = paired_differences(gains["adversarial"], gains["control"])
        return gains

    def curve(self, name: str) -> dict[float, Scores]:
        """Pools a column's scores at each temperature that all of its runs have."""
        results = self.results[name]
        return {
            temperature: pooled([result.curve[temperature].scores for result in results])
            for temperature in results[0].curve
            if all(temperature in result.curve for result in results)
        }

    def as_json(self) -> dict[str, Any]:
        columns = {name: self._column_json(name) for name in self.results}
        if "control" in columns:  # controls alone still have their adversarial stage
            columns.setdefault("adversarial", columns["control"])
        differences = {
            name: {key: estimate.as_difference() for key, estimate in gains.items()}
            for name, gains in self.gains.items()
        }
        runs = [
            {"run": run.path.name, "role": self.role(run, evaluation)}
            | values_of(list(evaluation.stages.values())[-1].scores)
            for run, evaluation in zip(self.runs, self.evaluations, strict=True)
        ]
        conditions = asdict(self.conditions)
        return columns | {"differences": differences, "runs": runs, "conditions": conditions}

    def _column_json(self, name: str) -> dict[str, Any]:
        scores = self.scores[name]
        plain = {key: value for key, value in scores.items() if not key.startswith(_CLOZE)}
        cloze: dict[str, Any] = {
            key.removeprefix(_CLOZE): {"accuracy": estimate.value, **estimate.bounds()}
            for key, estimate in scores.items()
            if key not in plain
        }
        cloze |= {key: {"choices": picks} for key, picks in self.results[name][0].choices.items()}
        return values_of(plain) | {
            "intervals": {key: estimate.bounds() for key, estimate in plain.items()},
            "cloze": cloze,
            "curve": [{"temperature": t, **values_of(s)} for t, s in self.curve(name).items()],
        }


def _gains(before: ModelResult, after: ModelResult) -> Scores:
    """Returns the paired differences, and what is left of the judge's if length does not change."""
    gains = paired_differences(after.scores, before.scores)
    if gain := gains.get("coherence"):
        longer = (length(after.endings) - length(before.endings)).stories[: len(gain.stories)]
        gains["coherence_at_equal_length"] = Estimate.intercept(gain.stories, longer)
    return gains
