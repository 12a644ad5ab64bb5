"""The ending generator's section of the report."""

import statistics
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from storyray.data.story import printable
from storyray.endings.evaluation import tables
from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.results import SEARCH, ModelResult
from storyray.endings.evaluation.verdict import decide
from storyray.endings.inference import EndingModel
from storyray.evaluation import plots

_EXAMPLES, _REWARD_EXAMPLES, _ROLLOUTS = 10, 6, 32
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
    """Returns the variables of `report.html`. Its examples come from the first adversarial run."""
    runs, names = comparison.runs, [printable(run.path.name) for run in comparison.runs]
    first = runs[0], comparison.evaluations[0]
    run, evaluation = next(iter(comparison.with_role("adversarial")), first)
    contexts = [story[:-1] for story in run.held_out("test")[:_EXAMPLES]]
    results = comparison.results
    columns: dict[str, ModelResult] = {}
    columns |= {name: results[name][0] for name in ("people", "untuned") if name in results}
    columns["MLE"] = evaluation.stages["mle"]
    columns |= {name: results[name][0] for name in ("adversarial", "control") if name in results}
    model = EndingModel(run, None)
    rollouts = _ROLLOUTS // 4 if model.is_pretrained else _ROLLOUTS
    rewarded = []
    if model.has_discriminator:
        rewarded = model.token_rewards(contexts[:_REWARD_EXAMPLES], rollouts)
    controls = [run.settings.adversarial.shuffle_rewards for run in runs]
    return {
        "template": "endings/evaluation/report.html",
        "published": tables.PUBLISHED,
        "rollouts": rollouts,
        "names": names,
        "shown": printable(run.path.name),
        "verdict": decide(comparison),
        "conditions": comparison.conditions,
        "main_table": tables.main_table(comparison),
        "notes": tables.notes(comparison),
        "curves": tables.curves(comparison),
        "training": plots.training_curves(runs, names, plots.with_rewards(_PANELS, run), controls),
        "trade_off": quality_and_diversity(comparison),
        "contexts": [" ".join(context) for context in contexts],
        "endings": {name: result.endings for name, result in columns.items()},
        "rewarded": rewarded,
        "scale": _colour_scale([token.reward for ending in rewarded for token in ending] or [0.5]),
    }


def _colour_scale(rewards: Sequence[float]) -> tuple[float, float, float]:
    """Centres the colours on the mean reward, since a token is trained by its advantage."""
    mean, margin = statistics.fmean(rewards), max(2 * statistics.pstdev(rewards), 0.02)
    return mean - margin, mean, mean + margin


@rc_context(plots.STYLE)
def quality_and_diversity(comparison: Comparison) -> str:
    """Plots quality against distinct-2, with a point for each temperature."""
    qualities = ["coherence", "fluency", "relevance"] if comparison.is_judged else ["closeness"]
    figure = Figure((11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(qualities), squeeze=False)[0]
    for axes, key in zip(panels, qualities, strict=True):
        for name in comparison.results:
            points = {
                temperature: (scores["distinct_2"].value, scores[key].value)
                for temperature, scores in comparison.curve(name).items()
                if key in scores
            }
            colour = _COLOURS[name]
            if SEARCH in points:
                marker = "*" if name == "people" else "D"
                axes.plot(*points.pop(SEARCH), marker, color=colour, label=tables.COLUMNS[name])
            xs, ys = ([point[axis] for point in points.values()] for axis in (0, 1))
            axes.plot(xs, ys, ".-", color=colour)
            for temperature, point in points.items():
                axes.annotate(
                    f"{temperature:g}", point, (3, 3), textcoords="offset points", color=colour
                )
        axes.set(xlabel="distinct-2", ylabel=tables.MEASURES[key].label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return plots.image(figure)
