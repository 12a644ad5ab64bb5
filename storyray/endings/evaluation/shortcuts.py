"""Finds the two shortcuts to a higher score: blandness and brevity.

A safe, short ending is seldom wrong, so readers, judges and learned rewards all favour it. Both
checks use the endings to the test stories, so that `--cloze` cannot change a verdict.
"""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.text_metrics import distinct, length
from storyray.evaluation.estimates import Estimate

_BLAND = 0.9  # of the MLE model's distinct-2
_BRIEF = 0.8  # of the MLE model's length
_VANISHED = 0.5  # of the gain in coherence


def find_shortcuts(comparison: Comparison) -> list[str]:
    """Returns a phrase for each shortcut that adversarial training took, with its evidence."""
    found = []
    if ratio := _fallen_below(_BLAND, partial(distinct, order=2), comparison):
        found.append(f"blandness (distinct-2 is {ratio} of the MLE model's)")
    if ratio := _fallen_below(_BRIEF, length, comparison):
        found.append(f"brevity (the endings are {ratio} of the MLE model's length)")
    elif comparison.is_judged and _vanishes_at_equal_length(comparison):
        found.append("brevity (the endings are shorter, and at equal length no gain is shown)")
    return found


def _fallen_below(
    floor: float, measure: Callable[[Sequence[str]], Estimate], comparison: Comparison
) -> str | None:
    """Returns `measure` as a share of the MLE model's, if it is significantly under `floor`."""
    seeds = [evaluation.stages for _, evaluation in comparison.with_role("adversarial")]
    before, after = ([measure(s[stage].endings) for s in seeds] for stage in ("mle", "adversarial"))
    margins = [new - old.scaled(floor) for old, new in zip(before, after, strict=True)]
    if Estimate.pooled(margins).sign >= 0:
        return None
    return f"{fmean(new.value for new in after) / fmean(old.value for old in before):.0%}"


def _vanishes_at_equal_length(comparison: Comparison) -> bool:
    gains = comparison.gains["adversarial"]
    gain, rest = gains["coherence"], gains["coherence_at_equal_length"]
    is_shorter = _fallen_below(1, length, comparison) is not None
    return is_shorter and gain.sign > 0 and rest.sign <= 0 and rest.value < _VANISHED * gain.value
