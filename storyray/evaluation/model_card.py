"""Writes an export's model card: what the model is, how to load it, its metrics and settings."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from storyray.config.loading import to_yaml
from storyray.data.story import printable
from storyray.evaluation.findings import Findings
from storyray.evaluation.tables import phases
from storyray.runs.export import public_record, public_settings
from storyray.runs.run import Run


def model_card(run: Run[Any, Any], stage: str | None, findings: Findings | None) -> str:
    """Renders the card from `findings`, the run's last evaluation. It measures nothing itself."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "pages"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"text": _escape_markdown, "table": _markdown_table}
    settings = public_settings(run)
    return templates.get_template("card.md").render(
        settings=settings,
        recipe=to_yaml(settings),
        stage=stage,
        record=public_record(run),
        phases=phases(run.results),
        findings=findings,
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*<>\[\]|&])", r"\\\1", printable(text))


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = ([_escape_markdown(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body))
