"""Builds the HTML report's section for a set of narrative runs."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from storyray.data.story import printable
from storyray.evaluation import plots
from storyray.narrative.evaluation.comparison import NarrativeComparison
from storyray.narrative.evaluation.story_metrics import StoryMetrics
from storyray.narrative.run import NarrativeRun

_MAX_POINTS, _NAMED_TOPICS = 1200, 10
_GOLDEN_ANGLE = 137.5  # between hues, so that any few are far apart
_PANELS = (
    ("skipgram", "neighbour_loss", "SkipGram: training loss"),
    ("skipgram", "validation/next_event", "SkipGram: held-out next event"),
    ("ddpg", "critic_loss", "DDPG: critic's loss"),
    ("ddpg", "return", "DDPG: return while exploring"),
    ("ddpg", "validation/resemblance", "DDPG: held-out resemblance"),
    ("ddpg", "validation/return", "DDPG: return with no noise (★ is kept)"),
)


def section(comparison: NarrativeComparison) -> dict[str, Any]:
    runs, results = comparison.runs, comparison.evaluations[0].tellers
    names, metrics = [printable(run.path.name) for run in runs], StoryMetrics(runs[0].corpus, None)
    examples = {name: results[name].first for name in ("agent", "skipgram") if name in results}
    panels = plots.with_rewards(_PANELS, runs[0])
    return {
        "template": "narrative/evaluation/report.html",
        "names": names,
        "shown": names[0],
        "verdict": comparison.verdict,
        "tables": comparison.tables(),
        "notes": comparison.notes(),
        "training": plots.training_curves(runs, names, panels, [False] * len(runs)),
        "map": _event_map(runs[0], metrics, next(iter(examples.values()))[0]),
        "stories": {
            name: [_with_sources(runs[0], metrics, story) for story in stories]
            for name, stories in examples.items()
        },
    }


def _with_sources(
    run: NarrativeRun, metrics: StoryMetrics, story: Sequence[str]
) -> list[dict[str, Any]]:
    """Labels each event with the corpus story that it came from, and a hue for that story."""
    sources = metrics.sources(story)
    hues = {n: round(i * _GOLDEN_ANGLE) % 360 for i, n in enumerate(dict.fromkeys(sources))}
    return [
        {"text": text, "source": f"{run.corpus.stories[n].topic} {n + 1}", "hue": hues[n]}
        for text, n in zip(story, sources, strict=True)
    ]


@rc_context(plots.STYLE)
def _event_map(run: NarrativeRun, metrics: StoryMetrics, story: Sequence[str]) -> str:
    """Plots a t-SNE map of the events, with the path of `story` through it."""
    from sklearn.manifold import TSNE

    training = run.corpus.training_events
    events = list(dict.fromkeys([*story, *training[:: math.ceil(len(training) / _MAX_POINTS)]]))
    vectors = run.load_events().embed(events).packed.numpy()
    perplexity = min(30, (len(events) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
    points = tsne.fit_transform(vectors)
    topics = np.array([metrics.main_topic([event])[0] for event in events])

    figure = Figure((11, 5.2), layout="constrained")
    by_topic, by_place = figure.subplots(1, 2)
    named = [topic for topic, _ in Counter(topics).most_common(_NAMED_TOPICS)]
    by_topic.plot(*points[~np.isin(topics, named)].T, ".", color="#cccccc", markersize=4)
    dots = [by_topic.plot(*points[topics == topic].T, ".", markersize=4)[0] for topic in named]
    figure.legend(dots, named, loc="outside lower left", ncols=5, markerscale=2.5)
    places = by_place.scatter(*points.T, c=[metrics.places[e] for e in events], s=7, linewidths=0)
    figure.colorbar(places, label="mean place in the corpus's stories", shrink=0.6)
    for axes, title in ((by_topic, "By topic"), (by_place, "From start to end")):
        axes.plot(*points[: len(set(story))].T, ".-", color="black", linewidth=0.8)
        axes.set(title=title)
        axes.set_axis_off()
    return plots.image(figure)
