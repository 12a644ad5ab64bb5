"""Formats numbers for progress lines, tables and reports."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from storyray.evaluation.estimates import Estimate

_LARGEST_IN_FULL = 1e9

Rows = list[list[str]]
_RESULTS = {
    "steps": ("steps", ".0f"),
    "kept_step": ("step kept", ".0f"),
    "seconds": ("seconds", ".0f"),
    "perplexity": ("test perplexity", ".2f"),
    "discriminator_accuracy": ("discriminator's test accuracy", ".1%"),
    "next_event": ("test next event", ".3f"),
    "return": ("return", ".1f"),
    "events": ("events in a story", ".1f"),
    "resemblance": ("test resemblance", ".3f"),
}


def format_number(value: float, spec: str) -> str:
    """Formats `value` by `spec`. A huge one, as a diverged run gives, gets an exponent instead."""
    if abs(value) < _LARGEST_IN_FULL:
        return format(value, spec)
    return format(value, "+.2e" if spec.startswith("+") else ".2e")


@dataclass(frozen=True)
class Measure:
    """How a metric is printed: its label, its decimal places, and a `scale` of 100 for percent."""

    label: str
    digits: int
    scale: int = 1

    def number(self, value: float, signed: bool = False) -> str:
        return format_number(value * self.scale, f"{'+' if signed else ''}z.{self.digits}f")

    def cell(self, estimate: Estimate | None, signed: bool = False) -> str:
        """Formats an estimate and its interval for a table."""
        if estimate is None:
            return ""
        interval = ", ".join(self.number(end, signed) for end in estimate.interval or ())
        return self.number(estimate.value, signed) + (f" [{interval}]" if interval else "")

    def change(self, difference: Estimate) -> str:
        """Formats a difference and its interval for a sentence."""
        interval = " to ".join(self.number(end, signed=True) for end in difference.interval or ())
        return self.number(difference.value, signed=True) + (
            f" (95%: {interval})" if interval else ""
        )


def phases(results: Mapping[str, Mapping[str, float]]) -> Rows:
    """Tabulates a run's `results`, which training measured at the end of each phase."""
    keys = dict.fromkeys(key for metrics in results.values() for key in metrics)
    shown = {key: column for key, column in _RESULTS.items() if key in keys}
    for name in own_reward_names(keys):
        shown[f"reward/{name}_before"] = (f"test {name}, before", ".3f")
        shown[f"reward/{name}"] = ("after", ".3f")
    rows = [["phase", *(title for title, _ in shown.values())]]
    for phase, metrics in results.items():
        cells = (
            format_number(metrics[k], spec) if k in metrics else ""
            for k, (_, spec) in shown.items()
        )
        rows.append([phase, *cells])
    return rows


def own_reward_names(metrics: Iterable[str]) -> list[str]:
    return [key[len("reward/") : -len("_before")] for key in metrics if key.endswith("_before")]


def format_p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
