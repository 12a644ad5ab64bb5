"""One page that needs no network and runs no script."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from storyray.data.story import printable
from storyray.evaluation import plots, table
from storyray.evaluation.comparison import Comparison
from storyray.evaluation.verdict import decide
from storyray.runs.writer import Writer

SIGNATURE = '<meta name="generator" content="storyray report">'

_SIDE_BY_SIDE, _COLOURED, _ROLLOUTS = 10, 6, 32
_FIXED = ("people", "untuned")
_PANELS = (
    ("mle", "loss", "MLE: training loss"),
    ("mle", "validation/perplexity", "MLE: held-out perplexity"),
    ("discriminator", "discriminator_loss", "Discriminator: training loss"),
    ("adversarial", "reward", "RL: reward"),
    ("adversarial", "reward_spread", "RL: spread of the rewards"),
    ("adversarial", "validation/discriminator_accuracy", "RL: discriminator's held-out accuracy"),
    ("adversarial", "validation/perplexity", "RL: held-out perplexity"),
    ("adversarial", "validation/distinct_2", "RL: held-out distinct-2"),
    ("adversarial", "validation/closeness", "RL: held-out closeness (★ is kept)"),
)


def render(sections: Sequence[dict[str, Any]], headline: str | None = None) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    headline = headline or sections[0]["verdict"].sentence
    if len(sections) > 1:
        helped = sum(section["verdict"].helped == "yes" for section in sections)
        headline = f"Reinforcement learning helped in {helped} of these {len(sections)} set-ups."
    return pages.get_template("report.html").render(headline=headline, sections=sections)


def section(comparison: Comparison) -> dict[str, Any]:
    runs = [entry.run for entry in comparison.entries]
    names = [printable(run.path.name) for run in runs]
    shown = (comparison.having("adversarial") or comparison.entries)[0]
    contexts = [story[:-1] for story in shown.run.held_out("test")[:_SIDE_BY_SIDE]]
    columns = {name: each[0] for name, each in comparison.measured.items() if name in _FIXED}
    columns["MLE"] = shown.evaluation.stages["mle"]
    for entry in (shown, *comparison.having("control")[:1]):
        if entry.role != "mle":
            columns[entry.role] = entry.evaluation.stages["adversarial"]
    controls = [run.settings.adversarial.shuffle_rewards for run in runs]
    writer, few = Writer(shown.run, None), contexts[:_COLOURED]
    rollouts = _ROLLOUTS // 4 if shown.run.settings.generator.pretrained else _ROLLOUTS
    credits = writer.credit(few, rollouts) if writer.has_discriminator else []
    return {
        "template": "endings.html",
        "published": table.PUBLISHED,
        "rollouts": rollouts,
        "names": names,
        "shown": printable(shown.run.path.name),
        "verdict": decide(comparison),
        "conditions": comparison.conditions,
        "figures": table.figures(comparison),
        "notes": table.notes(comparison),
        "curves": table.curves(comparison),
        "training": plots.training_curves(
            runs, names, plots.with_rewards(_PANELS, runs[0]), controls
        ),
        "trade_off": plots.quality_and_diversity(comparison),
        "contexts": [" ".join(context) for context in contexts],
        "endings": {name: measured.endings for name, measured in columns.items()},
        "credits": credits,
        "scale": _colour_scale([token.reward for ending in credits for token in ending] or [0.5]),
    }


def _colour_scale(rewards: Sequence[float]) -> tuple[float, float, float]:
    """Around the mean, since a token is learned from by how its reward differs from the usual."""
    mean, reach = statistics.fmean(rewards), max(2 * statistics.pstdev(rewards), 0.02)
    return mean - reach, mean, mean + reach
