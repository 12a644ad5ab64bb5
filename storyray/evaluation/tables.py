"""How numbers are printed in progress lines, tables and reports."""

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
    label: str
    digits: int
    scale: int = 1

    def number(self, value: float, signed: bool = False) -> str:
        return format_number(value * self.scale, f"{'+' if signed else ''}z.{self.digits}f")

    def cell(self, estimate: Estimate | None, signed: bool = False) -> str:
        if estimate is None:
            return ""
        within = ", ".join(self.number(end, signed) for end in estimate.interval or ())
        return self.number(estimate.value, signed) + (f" [{within}]" if within else "")

    def change(self, difference: Estimate) -> str:
        """For a sentence."""
        within = " to ".join(self.number(end, signed=True) for end in difference.interval or ())
        return self.number(difference.value, signed=True) + (f" (95%: {within})" if within else "")


def phases(results: Mapping[str, Mapping[str, float]]) -> Rows:
    """A run's `results`: what training itself measured."""
    found = dict.fromkeys(key for figures in results.values() for key in figures)
    shown = {key: how for key, how in _RESULTS.items() if key in found}
    for name in own_reward_names(found):
        shown[f"reward/{name}_before"] = (f"test {name}, before", ".3f")
        shown[f"reward/{name}"] = ("after", ".3f")
    rows = [["phase", *(title for title, _ in shown.values())]]
    for phase, figures in results.items():
        cells = (
            format_number(figures[k], spec) if k in figures else ""
            for k, (_, spec) in shown.items()
        )
        rows.append([phase, *cells])
    return rows


def own_reward_names(figures: Iterable[str]) -> list[str]:
    return [key[len("reward/") : -len("_before")] for key in figures if key.endswith("_before")]


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
