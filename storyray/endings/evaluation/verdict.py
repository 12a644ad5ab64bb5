"""Decides whether adversarial training helped, by metrics that are chosen before any is seen.

Asking whether any of a dozen metrics rose would find a yes in noise about a quarter of the time.
So closeness must rise. A judge's relevance must rise too, but cannot give a yes alone, since a
copy of the context wins it.
"""

from storyray.endings.evaluation import tables
from storyray.endings.evaluation.comparison import Comparison
from storyray.endings.evaluation.tables import MEASURES
from storyray.evaluation.estimates import MIN_STORIES, Scores
from storyray.evaluation.findings import Findings, Verdict, too_few


def findings(comparison: Comparison) -> Findings:
    """Gathers the verdict, the JSON, the tables and the notes."""
    shown = [tables.main_table(comparison), tables.curves(comparison), tables.choices(comparison)]
    shown.append(tables.PUBLISHED if comparison.conditions.cloze else [])
    notes = tables.notes(comparison)
    return Findings(decide(comparison), comparison.as_json(), list(filter(None, shown)), notes)


def decide(comparison: Comparison) -> Verdict:
    gains, conditions = comparison.gains, comparison.conditions
    if not gains:
        return Verdict("unclear", "Adversarial training has not finished, so there is no verdict.")
    if conditions.test_stories < MIN_STORIES:
        return too_few(conditions.test_stories, MIN_STORIES, "held out for test", "data.held_out")
    if conditions.judge and conditions.curve_stories < MIN_STORIES:
        return too_few(conditions.curve_stories, MIN_STORIES, "seen by the judge", "--stories")

    keys = ["closeness", "relevance"] if conditions.judge else ["closeness"]

    def direction(changes: Scores) -> int:
        return min(changes[key].sign for key in keys)

    role = "adversarial" if "adversarial" in gains else "control"
    gain, seeds = gains[role], comparison.with_role(role)
    evidence = (
        ", ".join(f"{MEASURES[k].label} moved by {MEASURES[k].change(gain[k])}" for k in keys)
        + (f" over {len(seeds)} seeds" if len(seeds) > 1 else "")
        + f" and perplexity by {MEASURES['perplexity'].number(gain['perplexity'].value, True)}"
    )
    if role == "control":
        return Verdict("unclear", f"This is a control, whose rewards were shuffled: {evidence}.")
    if all(run.results["adversarial"]["kept_step"] == 0 for run, _ in seeds):
        return Verdict(
            "no", "No adversarial step did better on validation, so the MLE model was kept."
        )
    if direction(gain) < 0:
        return Verdict("no", f"Adversarial training made the endings worse: {evidence}.")
    if direction(gain) == 0:
        return Verdict(
            "unclear", f"There is no evidence that adversarial training helped: {evidence}."
        )

    if conditions.judge:
        fluency = comparison.scores[role]["fluency"] - comparison.scores["people"]["fluency"]
        if fluency.sign < 0 and gain["fluency"].sign < 0:
            return Verdict(
                "unclear",
                f"Adversarial training traded fluency for relevance: {evidence}, "
                f"but fluency fell, and ended {-fluency.value:.2f} below people's.",
            )
    if "over_control" not in gains:
        return Verdict(
            "yes",
            f"Adversarial training helped: {evidence}, though without a control "
            "(adversarial.shuffle_rewards=true) the gain may not be the discriminator's.",
        )
    lead = " and ".join(f"{MEASURES[k].change(gains['over_control'][k])} in {k}" for k in keys)
    if direction(gains["over_control"]) <= 0:
        return Verdict(
            "unclear",
            f"The gain cannot be credited to the discriminator: {evidence}, but the lead over the "
            f"shuffled-reward control is {lead}.",
        )
    return Verdict(
        "yes",
        f"Adversarial training helped: {evidence}, and the lead over the shuffled-reward control "
        f"is {lead}.",
    )
