"""Renders the report: one HTML page that needs no network and runs no script."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

SIGNATURE = '<meta name="generator" content="storyray report">'


def render(sections: Sequence[dict[str, Any]], headline: str | None = None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(
            [Path(__file__).parent / "pages", Path(__file__).parents[1]]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    headline = headline or sections[0]["verdict"].sentence
    if len(sections) > 1:
        helped = sum(section["verdict"].helped == "yes" for section in sections)
        headline = f"Reinforcement learning helped in {helped} of these {len(sections)} set-ups."
    return templates.get_template("report.html").render(headline=headline, sections=sections)
