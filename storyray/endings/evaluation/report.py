"""The ending generator's section of the report."""

import statistics
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from storyray.data.story import printable
from storyray.endings.evaluation import tables
from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.results import SEARCH
from storyray.endings.evaluation.tables import COLUMNS, MEASURES
from storyray.endings.evaluation.verdict import decide
from storyray.endings.inference import EndingModel
from storyray.evaluation import plots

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


_COLOURS = {
    "people": "#000000",
    "untuned": "#009e73",
    "mle": "#0072b2",
    "adversarial": "#d55e00",
    "control": "#888888",
}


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
    writer, few = EndingModel(shown.run, None), contexts[:_COLOURED]
    rollouts = _ROLLOUTS // 4 if shown.run.settings.generator.pretrained else _ROLLOUTS
    credits = writer.credit(few, rollouts) if writer.has_discriminator else []
    return {
        "template": "endings/evaluation/report.html",
        "published": tables.PUBLISHED,
        "rollouts": rollouts,
        "names": names,
        "shown": printable(shown.run.path.name),
        "verdict": decide(comparison),
        "conditions": comparison.conditions,
        "figures": tables.figures(comparison),
        "notes": tables.notes(comparison),
        "curves": tables.curves(comparison),
        "training": plots.training_curves(
            runs, names, plots.with_rewards(_PANELS, runs[0]), controls
        ),
        "trade_off": quality_and_diversity(comparison),
        "contexts": [" ".join(context) for context in contexts],
        "endings": {name: measured.endings for name, measured in columns.items()},
        "credits": credits,
        "scale": _colour_scale([token.reward for ending in credits for token in ending] or [0.5]),
    }


def _colour_scale(rewards: Sequence[float]) -> tuple[float, float, float]:
    """Around the mean, since a token is learned from by how its reward differs from the usual."""
    mean, reach = statistics.fmean(rewards), max(2 * statistics.pstdev(rewards), 0.02)
    return mean - reach, mean, mean + reach


@rc_context(plots.STYLE)
def quality_and_diversity(comparison: Comparison) -> str:
    qualities = ["fluency", "relevance"] if comparison.conditions.judge else ["closeness"]
    figure = Figure((11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(qualities), squeeze=False)[0]
    for axes, key in zip(panels, qualities, strict=True):
        for name in comparison.measured:
            points = {
                temperature: (scores["distinct_2"].value, scores[key].value)
                for temperature, scores in comparison.curve(name).items()
                if key in scores
            }
            colour = _COLOURS[name]
            if SEARCH in points:
                marker = "*" if name == "people" else "D"
                axes.plot(*points.pop(SEARCH), marker, color=colour, label=COLUMNS[name])
            across, up = ([point[axis] for point in points.values()] for axis in (0, 1))
            axes.plot(across, up, ".-", color=colour)
            for temperature, point in points.items():
                axes.annotate(
                    f"{temperature:g}", point, (3, 3), textcoords="offset points", color=colour
                )
        axes.set(xlabel="distinct-2", ylabel=MEASURES[key].label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return plots.image(figure)
