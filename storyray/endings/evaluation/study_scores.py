"""The paper's Tables 2 and 3, from the raters' answers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from storyray.endings.evaluation.study_sheets import LEVELS, TIES, Key
from storyray.endings.model_store import STAGES
from storyray.evaluation.estimates import Estimate
from storyray.evaluation.tables import Measure, Rows, p_value

_OUTCOMES = (*TIES, *STAGES)


def fleiss_kappa(counts: ArrayLike) -> float | None:
    """Fleiss (1971), from how many raters put each subject in each class, [subjects, classes].

    It has no value with fewer than two raters, or when every rating is the same.
    """
    table = np.asarray(counts, float)
    if table.size == 0 or (raters := table[0].sum()) < 2:
        return None
    observed = ((table * (table - 1)).sum(1) / (raters * (raters - 1))).mean()
    chance = ((table.sum(0) / table.sum()) ** 2).sum()
    return None if chance == 1 else float((observed - chance) / (1 - chance))


def score_answers(key: Key, answers: Mapping[tuple[str, str], str]) -> dict[str, Any]:
    """A rater's scores of a story count once both models' endings have one."""
    given: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    outcomes = {}
    for (name, _), answer in answers.items():
        if item := key.scale.get(name):
            given[item.story, item.rater] |= dict.fromkeys(item.stages, int(answer))
        else:
            item = key.pairs[name]
            winner = answer if answer in TIES else item.stages["ab".index(answer)]
            outcomes[item.story, item.rater] = _OUTCOMES.index(winner)
    both = {place: scores for place, scores in given.items() if len(scores) == len(STAGES)}
    figures: dict[str, Any] = {
        "answered": len(answers),
        "blank": len(key.scale) + len(key.pairs) - len(answers),
        "unpaired": len(given) - len(both),
    }
    if both:
        figures["scale"] = {
            stage: _tally({place: s[stage] for place, s in both.items()}, LEVELS)
            | {"mean": float(np.mean([s[stage] for s in both.values()]))}
            for stage in STAGES
        } | {
            "gain": _gain(
                ((place, s["adversarial"] - s["mle"]) for place, s in both.items()), len(LEVELS) - 1
            )
        }
    if outcomes:
        worth = {_OUTCOMES.index("mle"): -1, _OUTCOMES.index("adversarial"): 1}
        figures["pairs"] = _tally(outcomes, _OUTCOMES) | {
            "gain": _gain(((place, worth.get(won, 0)) for place, won in outcomes.items()), 1)
        }
    return figures


def _tally(ratings: Mapping[tuple[int, int], int], classes: Sequence[str]) -> dict[str, Any]:
    """Kappa is over the stories that were rated by everyone who answered at all."""
    counts: dict[int, list[int]] = defaultdict(lambda: [0] * len(classes))
    for (story, _), rating in ratings.items():
        counts[story][rating] += 1
    raters = len({rater for _, rater in ratings})
    shares = np.sum(list(counts.values()), axis=0) / len(ratings)
    return {
        "shares": dict(zip(classes, shares.tolist(), strict=True)),
        "kappa": fleiss_kappa([row for row in counts.values() if sum(row) == raters]),
        "raters": raters,
        "stories": len(counts),
    }


def _gain(differences: Iterable[tuple[tuple[int, int], int]], largest: int) -> dict[str, Any]:
    """The mean difference. The story is the unit, since its raters saw the same two endings."""
    stories: dict[int, list[int]] = defaultdict(lambda: [0, 0])
    for (story, _), difference in differences:
        stories[story][0] += difference
        stories[story][1] += 1
    rows, limits = list(stories.values()), (-largest, largest)
    return Estimate.of_sums(lambda sums: sums[0] / sums[1], rows, limits).as_difference()


def tables(figures: Mapping[str, Any]) -> list[Rows]:
    """Beside the figures that Li et al. (2018) published."""
    made = []
    if scale := figures.get("scale"):
        columns = [
            ["Table 2", *LEVELS, "Mean score", "Agreement"],
            *(
                [title, *_shares(scale[stage]), f"{scale[stage]['mean']:.2f}", _kappa(scale[stage])]
                for stage, title in zip(STAGES, ("MLE", "adversarial"), strict=True)
            ),
            ["published MLE", "26.7%", "23.3%", "26.3%", "23.7%", "1.47", "0.339"],
            ["published adversarial", "17.7%", "21.0%", "27.0%", "34.3%", "1.78", "0.344"],
        ]
        made.append([list(row) for row in zip(*columns, strict=True)])
    if pairs := figures.get("pairs"):
        outcomes = ["Both good", "Both bad", "MLE is better", "Adversarial is better"]
        columns = [
            ["Table 3", *outcomes, "Agreement"],
            ["these raters", *_shares(pairs), _kappa(pairs)],
            ["published", "6.7%", "11.3%", "33.0%", "49.0%", "0.443"],
        ]
        made.append([list(row) for row in zip(*columns, strict=True)])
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
                [measure.label, difference, " to ".join(ends), p_value(gain["p"]), *counts]
            )
    return [*made, gains]


def _shares(tally: Mapping[str, Any]) -> list[str]:
    return [f"{share:.1%}" for share in tally["shares"].values()]


def _kappa(tally: Mapping[str, Any]) -> str:
    return "none" if tally["kappa"] is None else f"{tally['kappa']:.3f}"
