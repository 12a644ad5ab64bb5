"""Results on standard output."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = {
    "steps": ("steps", "{:.0f}"),
    "kept_step": ("step kept", "{:.0f}"),
    "seconds": ("seconds", "{:.0f}"),
    "perplexity": ("test perplexity", "{:.2f}"),
    "discriminator_accuracy": ("discriminator's test accuracy", "{:.1%}"),
    "next_event": ("test next event", "{:.3f}"),
    "return": ("return", "{:.1f}"),
    "events": ("events in a story", "{:.1f}"),
    "resemblance": ("test resemblance", "{:.3f}"),
}


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def print_results(results: Mapping[str, Mapping[str, float]]) -> None:
    shown = {key: how for key, how in _COLUMNS.items() if any(key in f for f in results.values())}
    rows = [["phase", *(title for title, _ in shown.values())]]
    for phase, figures in results.items():
        cells = (
            form.format(figures[key]) if key in figures else "" for key, (_, form) in shown.items()
        )
        rows.append([phase, *cells])
    print_table(rows)


def print_figures(figures: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(figures)
    else:
        print_table([[name, _figure(value)] for name, value in figures.items()])


def _figure(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_figure(part)}" for name, part in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
