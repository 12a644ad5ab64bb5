"""Renders a sweep's HTML report."""

import math

from matplotlib import rc_context
from matplotlib.figure import Figure

from storyray.data.story import printable
from storyray.evaluation import plots
from storyray.evaluation.report import render
from storyray.tuning.result import SweepResult
from storyray.tuning.sweep import Range, format_value

_TRIALS_IN_LEGEND = 8
_PANELS_IN_A_ROW = 3


def render_sweep(result: SweepResult) -> str:
    section = {
        "template": "tuning/report.html",
        "names": [printable(result.folder.name)],
        "metric": result.sweep.metric,
        "ranking": result.table(),
        "effects": result.effects(),
        "curves": _curves(result),
        "scatter": _scatter(result),
        "failed": [trial for trial in result.ranked if trial.error],
    }
    return render([section], result.headline)


@rc_context(plots.STYLE)
def _curves(result: SweepResult) -> str:
    figure = Figure((11, 4), layout="constrained")
    axes = figure.subplots()
    for rank, trial in enumerate(trial for trial in result.ranked if trial.curve):
        steps, values = zip(*((score.step, score.value) for score in trial.curve), strict=True)
        named = rank < _TRIALS_IN_LEGEND
        colour, label = (f"C{rank}", f"trial {trial.number}") if named else ("#bbbbbb", None)
        axes.plot(steps, values, ".-", color=colour, label=label, zorder=2 + named)
        if trial.status == "stopped":
            axes.plot(steps[-1], values[-1], "x", color=colour, markersize=9)
    axes.set(xlabel="step of the last phase", ylabel=result.sweep.metric)
    if axes.lines:
        figure.legend(loc="outside right upper")
    return plots.image(figure)


@rc_context(plots.STYLE)
def _scatter(result: SweepResult) -> str:
    space = result.sweep.space
    columns = min(len(space), _PANELS_IN_A_ROW)
    rows = math.ceil(len(space) / columns)
    figure = Figure((11, 3 * rows), layout="constrained")
    for index, (key, options) in enumerate(space.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        for trial, score in result.scored:
            value = trial.values[key]
            axes.errorbar(
                value if isinstance(options, Range) else options.index(value),
                score.value,
                score.margin,
                fmt="o" if trial.kept else "x",
                color="#d55e00" if trial is result.best else "#0072b2",
                ecolor="#cccccc",
                zorder=2 + (trial is result.best),
            )
        if not isinstance(options, Range):
            axes.set_xticks(range(len(options)), list(map(format_value, options)))
            axes.set_xlim(-0.5, len(options) - 0.5)
        elif options.log and result.scored:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.tick_params(which="minor", labelbottom=False)
        axes.set(title=key, ylabel=result.sweep.metric)
    return plots.image(figure)
