"""Did adversarial training help? One measure decides, and it is chosen before any is seen.

Asking whether any of a dozen measures rose would find a yes in noise about a quarter of the time.
"""

from dataclasses import dataclass
from typing import Literal

from storyray.evaluation.comparison import Comparison
from storyray.evaluation.table import MEASURES

Answer = Literal["yes", "no", "unclear"]


@dataclass(frozen=True)
class Verdict:
    helped: Answer
    sentence: str


def decide(comparison: Comparison) -> Verdict:
    gains = comparison.gains
    if not gains:
        return Verdict("unclear", "Adversarial training has not finished, so there is no verdict.")
    key = "relevance" if comparison.conditions.judge else "closeness"
    role = "adversarial" if "adversarial" in gains else "control"
    gain, perplexity = gains[role][key], gains[role]["perplexity"]
    seeds = len(comparison.having(role))
    evidence = (
        f"{MEASURES[key].label} moved by {MEASURES[key].change(gain)}"
        + (f" over {seeds} seeds" if seeds > 1 else "")
        + f" and perplexity by {MEASURES['perplexity'].number(perplexity.value, signed=True)}"
    )
    if role == "control":
        return Verdict("unclear", f"This is a control, whose rewards were shuffled: {evidence}.")
    if all(entry.run.results["adversarial"]["kept_step"] == 0 for entry in comparison.having(role)):
        return Verdict(
            "no", "Adversarial training failed every check, so the MLE model was kept as it was."
        )
    if gain.sign < 0:
        return Verdict("no", f"Adversarial training made the endings worse: {evidence}.")
    if gain.sign == 0:
        return Verdict(
            "unclear", f"There is no evidence that adversarial training helped: {evidence}."
        )

    if key == "relevance":
        fluency = comparison.scores[role]["fluency"] - comparison.scores["people"]["fluency"]
        if fluency.sign < 0 and gains[role]["fluency"].sign < 0:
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
    lead = gains["over_control"][key]
    if lead.sign <= 0:
        return Verdict(
            "unclear",
            f"The gain cannot be credited to the discriminator: {evidence}, but the lead over the "
            f"shuffled-reward control is {MEASURES[key].change(lead)}.",
        )
    return Verdict(
        "yes",
        f"Adversarial training helped: {evidence}, and the lead over the shuffled-reward control "
        f"is {MEASURES[key].change(lead)}.",
    )
