"""Prints results to standard output, as tables or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from storyray.data.story import printable
from storyray.evaluation.tables import phases


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_results(results: Mapping[str, Mapping[str, float]]) -> None:
    print_table(phases(results))


def print_metrics(metrics: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(metrics)
    else:
        print_table([[name, _format(value)] for name, value in metrics.items()])


def _format(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_format(part)}" for name, part in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
