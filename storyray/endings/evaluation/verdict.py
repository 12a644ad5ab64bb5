"""Decides whether adversarial training helped, by one metric that is chosen before any is seen.

Asking whether any of a dozen metrics rose would find a yes in noise about a quarter of the time.
So the judge's coherence decides. With no judge closeness does, and the verdict says how little
that shows.
"""

import math

from storyray.data.story import printable
from storyray.endings.evaluation import tables
from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.shortcuts import find_shortcuts
from storyray.endings.evaluation.tables import MEASURES
from storyray.endings.run import EndingRun
from storyray.evaluation.estimates import MIN_STORIES
from storyray.evaluation.findings import Findings, Verdict, too_few
from storyray.evaluation.tables import own_reward_names

_NO_JUDGE = (
    "This rests on closeness, which is a weak guide to quality. It takes a judge (--judge) or a "
    "study to say whether readers gain."
)


def findings(comparison: Comparison) -> Findings:
    """Gathers the verdict, the JSON, the tables and the notes."""
    shown = [tables.main_table(comparison), tables.curves(comparison), tables.choices(comparison)]
    shown.append(tables.PUBLISHED if comparison.conditions.cloze else [])
    notes = tables.notes(comparison)
    return Findings(decide(comparison), comparison.as_json(), list(filter(None, shown)), notes)


def decide(comparison: Comparison) -> Verdict:
    conditions, runs = comparison.conditions, comparison.with_role("adversarial")
    key = "coherence" if comparison.is_judged else "closeness"
    if not comparison.gains:
        return Verdict("unclear", "Adversarial training has not finished, so there is no verdict.")
    if conditions.test_stories < MIN_STORIES:
        return too_few(conditions.test_stories, MIN_STORIES, "held out for test", "data.held_out")
    if comparison.is_judged and conditions.curve_stories < MIN_STORIES:
        return too_few(conditions.curve_stories, MIN_STORIES, "seen by the judge", "--stories")
    if not runs:
        evidence = _evidence(comparison, key, "control")
        return Verdict("unclear", f"This is a control, whose rewards were shuffled: {evidence}.")
    if all(run.results["adversarial"]["kept_step"] == 0 for run, _ in runs):
        return Verdict(
            "no", "No adversarial step did better on validation, so the MLE model was kept."
        )
    if comparison.is_judged:
        return _decide_by(key, comparison)
    verdict = _rewards_against_closeness(comparison) or _decide_by(key, comparison)
    trained = runs[0][0].settings.adversarial
    if verdict.helped == "yes" and trained.closeness and trained.group_size > 1:
        verdict = Verdict("unclear", f"{verdict.sentence} But it was rewarded for closeness.")
    return Verdict(verdict.helped, f"{verdict.sentence} {_NO_JUDGE}")


def _decide_by(key: str, comparison: Comparison) -> Verdict:
    """Gives a yes if the metric rose, by no shortcut, and by more than in any control."""
    gains, evidence = comparison.gains, _evidence(comparison, key)
    better, worse = "helped", "made the endings worse"
    if key == "closeness":
        better, worse = (f"made the endings {how} like the human ones" for how in ("more", "less"))
    if gains["adversarial"][key].sign < 0:
        return Verdict("no", f"Adversarial training {worse}: {evidence}.")
    if gains["adversarial"][key].sign == 0:
        return Verdict(
            "unclear", f"There is no evidence that adversarial training helped: {evidence}."
        )
    if shortcuts := " and ".join(find_shortcuts(comparison)):
        return Verdict("unclear", f"The gain was bought with {shortcuts}: {evidence}.")
    if "over_control" not in gains:
        return Verdict(
            "yes",
            f"Adversarial training {better}: {evidence}, though without a control "
            "(adversarial.shuffle_rewards=true) the gain may not come from the rewards.",
        )
    lead = gains["over_control"][key]
    over_control = f"the lead over the shuffled-reward control is {MEASURES[key].change(lead)}"
    if lead.sign <= 0:
        return Verdict(
            "unclear",
            f"The gain cannot be credited to the rewards: {evidence}, but {over_control}.",
        )
    return Verdict("yes", f"Adversarial training {better}: {evidence}, and {over_control}.")


def _rewards_against_closeness(comparison: Comparison) -> Verdict | None:
    """Returns the verdict on runs that improved a reward of their own, and not closeness.

    Neither can overrule the other. Closeness knows one good ending, and training aimed at the
    reward.
    """
    seeds = [_improved_rewards(run) for run, _ in comparison.with_role("adversarial")]
    improved = [f"'{printable(name)}'" for name in sorted(set.intersection(*seeds))]
    if not improved or comparison.gains["adversarial"]["closeness"].sign > 0:
        return None
    shortcuts = " and ".join(find_shortcuts(comparison))
    return Verdict(
        "unclear",
        f"Adversarial training improved the run's own reward, {' and '.join(improved)}, but "
        f"nothing else confirms a gain: {_evidence(comparison, 'closeness')}."
        + (f" The reward's gain was bought with {shortcuts}." if shortcuts else ""),
    )


def _improved_rewards(run: EndingRun) -> set[str]:
    """Returns the run's own rewards that moved significantly the way that their weights ask."""
    results, rewards, improved = run.results["adversarial"], run.settings.own_rewards, set()
    for name in rewards.keys() & own_reward_names(results):
        before, after, high = (results[f"reward/{name}{end}"] for end in ("_before", "", "_high"))
        margin = math.sqrt(2) * (high - after)  # of a difference of two such means
        if rewards[name].weight * (after - before) > abs(rewards[name].weight) * margin:
            improved.add(name)
    return improved


def _evidence(comparison: Comparison, key: str, role: str = "adversarial") -> str:
    gain, seeds = comparison.gains[role], len(comparison.with_role(role))
    return (
        f"{MEASURES[key].label} moved by {MEASURES[key].change(gain[key])}"
        + (f" over {seeds} seeds" if seeds > 1 else "")
        + f" and perplexity by {MEASURES['perplexity'].number(gain['perplexity'].value, True)}"
    )
