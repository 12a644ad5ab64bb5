"""Scores the raters' answers, as in Tables 2 and 3 of Li et al. (2018)."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from storyray.endings.evaluation.study_sheets import LEVELS, TIES, Key
from storyray.endings.model_store import STAGES
from storyray.evaluation.estimates import Estimate
from storyray.evaluation.tables import Measure, Rows, format_p_value

Ratings = Mapping[tuple[int, int], int]
"""A number for each story and rater."""

_OUTCOMES = (*TIES, *STAGES)


def fleiss_kappa(ratings: Ratings) -> float | None:
    """Returns Fleiss' kappa (nltk's multi-pi) over the stories that every rater has rated.

    It is undefined with fewer than two raters, or when every rating is the same.
    """
    from nltk.metrics.agreement import AnnotationTask  # slow to import

    raters, counts = {rater for _, rater in ratings}, Counter(story for story, _ in ratings)
    complete = [
        (rater, story, rating)
        for (story, rater), rating in ratings.items()
        if counts[story] == len(raters)
    ]
    if len(raters) < 2 or len({rating for *_, rating in complete}) < 2:
        return None
    return float(AnnotationTask(complete).pi())


def score_endings(key: Key, answers: Mapping[tuple[str, str], str]) -> dict[str, Any]:
    """Scores the sheets. A rater's scores of a story count only if both models have one."""
    scores: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    outcomes = {}
    for (name, _), answer in answers.items():
        if item := key.scale.get(name):
            scores[item.story, item.rater] |= dict.fromkeys(item.stages, int(answer))
        else:
            item = key.pairs[name]
            winner = answer if answer in TIES else item.stages["ab".index(answer)]
            outcomes[item.story, item.rater] = _OUTCOMES.index(winner)
    paired = {row: by_stage for row, by_stage in scores.items() if len(by_stage) == len(STAGES)}
    metrics: dict[str, Any] = {
        "answered": len(answers),
        "blank": len(key.scale) + len(key.pairs) - len(answers),
        "unpaired": len(scores) - len(paired),
    }
    if paired:
        scale = metrics["scale"] = {}
        for stage in STAGES:
            ratings = {row: by_stage[stage] for row, by_stage in paired.items()}
            scale[stage] = _tally(ratings, LEVELS) | {"mean": fmean(ratings.values())}
        gains = {row: by_stage["adversarial"] - by_stage["mle"] for row, by_stage in paired.items()}
        scale["gain"] = _mean_gain(gains, len(LEVELS) - 1)
    if outcomes:
        points = {"mle": -1, "adversarial": 1}
        gains = {row: points.get(_OUTCOMES[outcome], 0) for row, outcome in outcomes.items()}
        metrics["pairs"] = _tally(outcomes, _OUTCOMES) | {"gain": _mean_gain(gains, 1)}
    return metrics


def _tally(ratings: Ratings, classes: Sequence[str]) -> dict[str, Any]:
    counts = Counter(ratings.values())
    return {
        "shares": {name: counts[index] / len(ratings) for index, name in enumerate(classes)},
        "kappa": fleiss_kappa(ratings),
        "raters": len({rater for _, rater in ratings}),
        "stories": len({story for story, _ in ratings}),
    }


def _mean_gain(gains: Ratings, largest: int) -> dict[str, Any]:
    """Tests the mean gain with the story as the unit, since its raters saw the same two endings."""
    stories: dict[int, list[int]] = defaultdict(list)
    for (story, _), gain in gains.items():
        stories[story].append(gain)
    rows, limits = [(sum(story), len(story)) for story in stories.values()], (-largest, largest)
    return Estimate.of_sums(lambda sums: sums[0] / sums[1], rows, limits).as_difference()


def tables(metrics: Mapping[str, Any]) -> list[Rows]:
    """Tabulates the scores beside those that the paper published."""
    paper_tables = []
    if scale := metrics.get("scale"):
        columns = [
            ["Table 2", *LEVELS, "Mean score", "Agreement"],
            *(
                [title, *_shares(scale[stage]), f"{scale[stage]['mean']:.2f}", _kappa(scale[stage])]
                for stage, title in zip(STAGES, ("MLE", "adversarial"), strict=True)
            ),
            ["published MLE", "26.7%", "23.3%", "26.3%", "23.7%", "1.47", "0.339"],
            ["published adversarial", "17.7%", "21.0%", "27.0%", "34.3%", "1.78", "0.344"],
        ]
        paper_tables.append([list(row) for row in zip(*columns, strict=True)])
    if pairs := metrics.get("pairs"):
        outcomes = ["Both good", "Both bad", "MLE is better", "Adversarial is better"]
        columns = [
            ["Table 3", *outcomes, "Agreement"],
            ["these raters", *_shares(pairs), _kappa(pairs)],
            ["published", "6.7%", "11.3%", "33.0%", "49.0%", "0.443"],
        ]
        paper_tables.append([list(row) for row in zip(*columns, strict=True)])
    gains = [["adversarial - MLE", "difference", "95% interval", "p", "stories", "raters"]]
    for part, measure in ((scale, Measure("mean score", 2)), (pairs, Measure("wins, %", 1, 100))):
        if part:
            gain, size = part["gain"], part.get("mle", part)
            ends = (
                measure.number(gain[end], True) for end in ("low", "high") if gain[end] is not None
            )
            difference = measure.number(gain["difference"], signed=True)
            counts = (str(size[name]) for name in ("stories", "raters"))
            gains.append(
                [measure.label, difference, " to ".join(ends), format_p_value(gain["p"]), *counts]
            )
    return [*paper_tables, gains]


def _shares(tally: Mapping[str, Any]) -> list[str]:
    return [f"{share:.1%}" for share in tally["shares"].values()]


def _kappa(tally: Mapping[str, Any]) -> str:
    return "none" if tally["kappa"] is None else f"{tally['kappa']:.3f}"
