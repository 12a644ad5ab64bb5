"""Runs that differ only in their seed, and their controls, taken together."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from storyray.endings.evaluation.results import Conditions, Evaluation, ModelResult
from storyray.endings.run import EndingRun
from storyray.evaluation.estimates import Scores, less, pooled, values_of
from storyray.evaluation.saved import setup_of

_CLOZE = "cloze/"


@dataclass(frozen=True)
class EvaluatedRun:
    run: EndingRun
    evaluation: Evaluation

    @cached_property
    def role(self) -> str:
        """What its last stage stands for: `mle`, `adversarial` or `control`."""
        if "adversarial" not in self.evaluation.stages:
            return "mle"
        return "control" if self.run.settings.adversarial.shuffle_rewards else "adversarial"


@dataclass(frozen=True)
class Comparison:
    entries: list[EvaluatedRun]

    @classmethod
    def group(cls, entries: Sequence[EvaluatedRun]) -> list["Comparison"]:
        """One for each set-up. A copy of a run is not another seed, and counts once."""
        groups: dict[str, dict[tuple[int, str], EvaluatedRun]] = {}
        for entry in entries:
            key = repr((setup_of(entry.run), entry.evaluation.conditions))
            groups.setdefault(key, {}).setdefault((entry.run.settings.seed, entry.role), entry)
        return [cls(list(group.values())) for group in groups.values()]

    @property
    def conditions(self) -> Conditions:
        return self.entries[0].evaluation.conditions

    def having(self, role: str) -> list[EvaluatedRun]:
        return [entry for entry in self.entries if entry.role == role]

    @cached_property
    def measured(self) -> dict[str, list[ModelResult]]:
        """For `people`, `untuned`, `mle`, `adversarial` and `control`, where they are present."""
        first = {e.evaluation.models["mle"]: e.evaluation.stages["mle"] for e in self.entries}
        untuned = [e.evaluation.untuned for e in self.entries if e.evaluation.untuned]
        found = {"people": [self.entries[0].evaluation.people]}
        found |= {"untuned": untuned[:1]} if untuned else {}
        found["mle"] = list(first.values())
        for role in ("adversarial", "control"):
            if entries := self.having(role):
                found[role] = [entry.evaluation.stages["adversarial"] for entry in entries]
        return found

    @cached_property
    def scores(self) -> dict[str, Scores]:
        return {name: pooled([m.scores for m in each]) for name, each in self.measured.items()}

    @cached_property
    def gains(self) -> dict[str, Scores]:
        """Paired differences: `adversarial` and `control` less their MLE, and `over_control`."""
        gains = {}
        for role in ("adversarial", "control"):
            if stages := [entry.evaluation.stages for entry in self.having(role)]:
                gains[role] = pooled(
                    [less(each["adversarial"].scores, each["mle"].scores) for each in stages]
                )
        if len(gains) == 2:
            gains["over_control"] = less(gains["adversarial"], gains["control"])
        return gains

    def as_json(self) -> dict[str, Any]:
        figures = {name: self._column(name) for name in self.measured}
        if "control" in figures:  # controls alone still have their adversarial stage
            figures.setdefault("adversarial", figures["control"])
        differences = {
            name: {key: estimate.as_difference() for key, estimate in gains.items()}
            for name, gains in self.gains.items()
        }
        runs = [
            {
                "run": entry.run.path.name,
                "role": entry.role,
                **values_of(list(entry.evaluation.stages.values())[-1].scores),
            }
            for entry in self.entries
        ]
        return figures | {
            "differences": differences,
            "runs": runs,
            "conditions": asdict(self.conditions),
        }

    def curve(self, name: str) -> dict[float, Scores]:
        """At the temperatures that every run of a column has."""
        each = self.measured[name]
        shared = [
            temperature
            for temperature in each[0].curve
            if all(temperature in m.curve for m in each)
        ]
        return {
            temperature: pooled([m.curve[temperature].scores for m in each])
            for temperature in shared
        }

    def _column(self, name: str) -> dict[str, Any]:
        scores = self.scores[name]
        plain = {key: value for key, value in scores.items() if not key.startswith(_CLOZE)}
        cloze: dict[str, Any] = {
            key.removeprefix(_CLOZE): {"accuracy": estimate.value, **estimate.bounds()}
            for key, estimate in scores.items()
            if key not in plain
        }
        cloze |= {key: {"choices": made} for key, made in self.measured[name][0].choices.items()}
        return values_of(plain) | {
            "intervals": {key: estimate.bounds() for key, estimate in plain.items()},
            "cloze": cloze,
            "curve": [{"temperature": t, **values_of(s)} for t, s in self.curve(name).items()],
        }
