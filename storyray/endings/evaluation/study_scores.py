"""Scores the raters' answers, as in Tables 2 and 3 of Li et al. (2018)."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any

from storyray.endings.evaluation.study_sheets import LEVELS, TIES, Item, Key
from storyray.endings.model_store import STAGES
from storyray.errors import StoryrayError
from storyray.evaluation.estimates import Estimate
from storyray.evaluation.study_questions import Answer
from storyray.evaluation.tables import Measure, Rows, format_p_value

Row = tuple[int, int]
"""A story and a rater."""

Ratings = Mapping[tuple[Hashable, int], int]
"""A class for each rated thing and rater."""

_MEAN, _WINS = Measure("mean score", 2), Measure("wins, %", 1, 100)


def fleiss_kappa(ratings: Ratings) -> float | None:
    """Returns Fleiss' kappa (nltk's multi-pi) over the things that every rater has rated.

    It is undefined with fewer than two raters, or when every rating is the same.
    """
    from nltk.metrics.agreement import AnnotationTask  # slow to import

    raters, counts = {rater for _, rater in ratings}, Counter(thing for thing, _ in ratings)
    complete = [
        (rater, thing, rating)
        for (thing, rater), rating in ratings.items()
        if counts[thing] == len(raters)
    ]
    if len(raters) < 2 or len({rating for *_, rating in complete}) < 2:
        return None
    return float(AnnotationTask(complete).pi())


def score_endings(key: Key, answers: Sequence[Answer], against: str | None) -> dict[str, Any]:
    """Scores the answers. A rater's scores of a story count only if every source has one.

    Each language model is one more rater.
    """
    against = against or key.sources[0]
    if against not in key.sources:
        raise StoryrayError(f"There is no source '{against}'. Choose {' or '.join(key.sources)}.")
    models = sorted({answer.model for answer in answers if answer.model})
    scores: dict[Row, dict[Item, int]] = defaultdict(dict)
    winners: dict[Row, str] = {}
    for answer in answers:
        item = key.scale.get(answer.item) or key.pairs[answer.item]
        row = (
            item.story,
            key.raters + 1 + models.index(answer.model) if answer.model else item.rater,
        )
        if answer.item in key.scale:
            scores[row][item] = int(answer.value)
        else:
            is_tie = answer.value in TIES
            winners[row] = answer.value if is_tie else item.sources["ab".index(answer.value)]
    paired = {
        row: items
        for row, items in scores.items()
        if {source for item in items for source in item.sources} == set(key.sources)
    }
    metrics: dict[str, Any] = {"unpaired": sum(len(scores[row]) for row in scores.keys() - paired)}
    if paired:
        metrics |= _score_scale(paired, key.sources, against)
    if winners:
        metrics["pairs"] = _score_pairs(winners, key.sources)
    return metrics


def _score_scale(
    scores: Mapping[Row, Mapping[Item, int]], sources: Sequence[str], against: str
) -> dict[str, Any]:
    """Averages a source's samples within a story first, counting an ending as often as it came."""

    def lead(source: str, other: str) -> dict[str, Any]:
        gains = {row: means[source][row] - means[other][row] for row in scores}
        return _mean_gain(gains, len(LEVELS) - 1)

    scale: dict[str, Any] = {}
    means: dict[str, dict[Row, float]] = {}
    for source in sources:
        samples = {
            row: {
                (item.ending, copy): score
                for item, score in items.items()
                for copy in range(item.sources.count(source))
            }
            for row, items in scores.items()
        }
        means[source] = {row: fmean(each.values()) for row, each in samples.items()}
        ratings: Ratings = {
            ((story, sample), rater): score
            for (story, rater), each in samples.items()
            for sample, score in each.items()
        }
        mean = fmean(means[source].values())
        scale[source] = _tally(ratings, LEVELS) | _sizes(scores) | {"mean": mean}
    if len(sources) == 2:
        scale["gain"] = lead(sources[1], sources[0])
    leads = {source: lead(source, against) for source in sources if source != against}
    return {"scale": scale, "against": against, "leads": leads}


def _score_pairs(winners: Mapping[Row, str], sources: Sequence[str]) -> dict[str, Any]:
    outcomes, points = (*TIES, *sources), {sources[0]: -1, sources[1]: 1}
    ratings: Ratings = {row: outcomes.index(winner) for row, winner in winners.items()}
    gains = {row: points.get(winner, 0) for row, winner in winners.items()}
    return _tally(ratings, outcomes) | _sizes(winners) | {"gain": _mean_gain(gains, 1)}


def _tally(ratings: Ratings, classes: Sequence[str]) -> dict[str, Any]:
    counts = Counter(ratings.values())
    return {
        "shares": {name: counts[index] / len(ratings) for index, name in enumerate(classes)},
        "kappa": fleiss_kappa(ratings),
    }


def _sizes(rows: Mapping[Row, object]) -> dict[str, int]:
    return {"raters": len({rater for _, rater in rows}), "stories": len({s for s, _ in rows})}


def _mean_gain(gains: Mapping[Row, float], largest: int) -> dict[str, Any]:
    """Tests the mean gain with the story as the unit, since its raters saw the same endings."""
    stories: dict[int, list[float]] = defaultdict(list)
    for (story, _), gain in gains.items():
        stories[story].append(gain)
    rows, limits = [(sum(story), len(story)) for story in stories.values()], (-largest, largest)
    return Estimate.of_sums(lambda sums: sums[0] / sums[1], rows, limits).as_difference()


def tables(metrics: Mapping[str, Any]) -> list[Rows]:
    """Tabulates the scores. Those of one run's two stages go beside the published ones."""
    scale, pairs = metrics.get("scale"), metrics.get("pairs")
    sources = [s for s in scale if s != "gain"] if scale else [*(pairs or {}).get("shares", ())][2:]
    if tuple(sources) == STAGES and metrics.get("against") in (None, STAGES[0]):
        return _paper_tables(scale, pairs)
    found = []
    if scale:
        found.append([["source", "mean score", *LEVELS, "agreement"]])
        for name in sources:
            tally = scale[name]
            found[-1].append([name, f"{tally['mean']:.2f}", *_shares(tally), _kappa(tally)])
    if leads := metrics.get("leads"):
        sizes = metrics["scale"][metrics["against"]]
        rows = (_gain_row(name, _MEAN, lead, sizes) for name, lead in leads.items())
        found.append([_gain_header(f"mean score less {metrics['against']}"), *rows])
    if pairs:
        outcomes = [*TIES, *(f"{name} is better" for name in sources), "agreement"]
        found.append([outcomes, [*_shares(pairs), _kappa(pairs)]])
        wins = _gain_row(_WINS.label, _WINS, pairs["gain"], pairs)
        found.append([_gain_header(f"{sources[1]} - {sources[0]}"), wins])
    return found


def _paper_tables(scale: Mapping[str, Any] | None, pairs: Mapping[str, Any] | None) -> list[Rows]:
    found, gains = [], [_gain_header("adversarial - MLE")]
    if scale:
        columns = [
            ["Table 2", *LEVELS, "Mean score", "Agreement"],
            *(
                [title, *_shares(scale[stage]), f"{scale[stage]['mean']:.2f}", _kappa(scale[stage])]
                for stage, title in zip(STAGES, ("MLE", "adversarial"), strict=True)
            ),
            ["published MLE", "26.7%", "23.3%", "26.3%", "23.7%", "1.47", "0.339"],
            ["published adversarial", "17.7%", "21.0%", "27.0%", "34.3%", "1.78", "0.344"],
        ]
        found.append([list(row) for row in zip(*columns, strict=True)])
        gains.append(_gain_row(_MEAN.label, _MEAN, scale["gain"], scale["mle"]))
    if pairs:
        outcomes = ["Both good", "Both bad", "MLE is better", "Adversarial is better"]
        columns = [
            ["Table 3", *outcomes, "Agreement"],
            ["these raters", *_shares(pairs), _kappa(pairs)],
            ["published", "6.7%", "11.3%", "33.0%", "49.0%", "0.443"],
        ]
        found.append([list(row) for row in zip(*columns, strict=True)])
        gains.append(_gain_row(_WINS.label, _WINS, pairs["gain"], pairs))
    return [*found, gains]


def _gain_header(title: str) -> list[str]:
    return [title, "difference", "95% interval", "p", "stories", "raters"]


def _gain_row(
    title: str, measure: Measure, gain: Mapping[str, Any], sizes: Mapping[str, Any]
) -> list[str]:
    ends = (measure.number(gain[end], True) for end in ("low", "high") if gain[end] is not None)
    difference = measure.number(gain["difference"], signed=True)
    counts = (str(sizes[name]) for name in ("stories", "raters"))
    return [title, difference, " to ".join(ends), format_p_value(gain["p"]), *counts]


def _shares(tally: Mapping[str, Any]) -> list[str]:
    return [f"{share:.1%}" for share in tally["shares"].values()]


def _kappa(tally: Mapping[str, Any]) -> str:
    return "none" if tally["kappa"] is None else f"{tally['kappa']:.3f}"
