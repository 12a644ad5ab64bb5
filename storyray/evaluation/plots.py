"""Draws the report's plots as SVG images that can be embedded in a page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from storyray.runs.run import Run

Panel = tuple[str, str, str]  # a phase, a metric and a title

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser has fonts for any script in a run's name
    "svg.hashsalt": "storyray",
    "text.parse_math": False,
}


def with_rewards(panels: Sequence[Panel], run: Run[Any, Any]) -> list[Panel]:
    """Adds a panel for each of the user's own rewards, before the last panel."""
    phase = panels[-1][0]
    own = [(phase, f"reward/{name}", f"RL: {name}") for name in run.settings.own_rewards]
    return [*panels[:-1], *own, panels[-1]]


@rc_context(STYLE)
def training_curves(
    runs: Sequence[Run[Any, Any]],
    names: Sequence[str],
    panels: Sequence[Panel],
    dashed: Sequence[bool],
) -> str:
    """Plots the panels in rows of three. A star in the last one marks the step that was kept."""
    height = -(-len(panels) // 3)
    figure = Figure((11, 2.5 * height), layout="constrained")
    grid, lines = [figure.add_subplot(height, 3, n + 1) for n in range(len(panels))], []
    for index, run in enumerate(runs):
        rows, kept = run.metrics.rows(), run.results.get(panels[-1][0], {}).get("kept_step")
        for axes, (phase, key, title) in zip(grid, panels, strict=True):
            points = {r["step"]: r[key] for r in rows if r["phase"] == phase and key in r}
            (line,) = axes.plot(
                list(points),
                list(points.values()),
                "--" if dashed[index] else "-",
                color=f"C{index}",
                marker="." if len(points) < 15 else "",
                linewidth=1.2,
            )
            axes.set(title=title, xlabel="step")
        lines.append(line)
        if kept is not None and kept in points:
            axes.plot(kept, points[kept], "*", color=f"C{index}", markersize=12)
    if len(runs) > 1:
        figure.legend(lines, names, loc="outside lower center", ncols=min(len(runs), 4))
    return image(figure)


def image(figure: Figure) -> str:
    """Returns the figure as a data URI."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
