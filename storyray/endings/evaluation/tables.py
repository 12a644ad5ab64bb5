"""Formats a comparison as tables and notes, for the terminal and the report."""

from collections.abc import Mapping

from storyray.config.section import without_folders
from storyray.data.story import printable
from storyray.endings.evaluation.comparison import Comparison
from storyray.evaluation.tables import (
    Measure,
    Rows,
    format_number,
    format_p_value,
    own_reward_names,
)

MEASURES = {
    "coherence": Measure("coherence", 3),
    "coherence_at_equal_length": Measure("coherence at equal length", 3),
    "relevance": Measure("relevance", 2),
    "fluency": Measure("fluency", 2),
    "closeness": Measure("closeness to the human ending", 3),
    "perplexity": Measure("perplexity for each word", 1),
    "bleu": Measure("BLEU, %", 1, 100),
    "distinct_1": Measure("distinct-1", 3),
    "distinct_2": Measure("distinct-2", 3),
    "self_bleu": Measure("self-BLEU, %", 1, 100),
    "length": Measure("length in words", 1),
    "copied_from_training": Measure("copied from training, %", 1, 100),
    "copied_from_context": Measure("copied from the context, %", 1, 100),
    "cloze/combined": Measure("cloze, combined, %", 1, 100),
    "cloze/generation": Measure("cloze by generation, %", 1, 100),
    "cloze/likelihood": Measure("cloze by likelihood, %", 1, 100),
    "cloze/ratio": Measure("cloze by likelihood ratio, %", 1, 100),
    "cloze/evidence": Measure("cloze by limited ratio, %", 1, 100),
    "cloze/discriminator": Measure("cloze by the discriminator, %", 1, 100),
    "cloze/context": Measure("baseline: nearest to the context, %", 1, 100),
    "cloze/stranger": Measure("baseline: another story's ending, %", 1, 100),
    "cloze/finality": Measure("baseline: ending-like words, %", 1, 100),
}
COLUMNS = {
    "people": "people",
    "untuned": "untuned",
    "mle": "MLE",
    "adversarial": "adversarial",
    "control": "control",
}
_DIFFERENCES = {"adversarial": "adversarial - MLE", "over_control": "adversarial - control"}

PUBLISHED = [
    ["as published by Li et al. (2018)", "distinct-1", "distinct-2", "cloze test set, %"],
    ["Seq2Seq-MLE, by generation", "0.038", "0.104", "58.6"],
    ["Seq2Seq-Adversarial, by generation", "0.064", "0.236", "62.6"],
    ["word2vec", "", "", "53.9"],
    ["Skip-thoughts", "", "", "55.2"],
    ["DSSM", "", "", "58.5"],
    ["conditional GAN", "", "", "60.9"],
]
"""The paper's Tables 4 and 5. None of these was measured here."""


def main_table(comparison: Comparison) -> Rows:
    """Tabulates each metric for each column, with the paired differences and their p-values."""
    scores, gains = comparison.scores, comparison.gains
    titles = _DIFFERENCES if "adversarial" in gains else {"control": "control - MLE"}
    differences = [name for name in titles if name in gains]
    rows = [
        ["", *(COLUMNS[n] for n in scores), *(t for n in differences for t in (titles[n], "p"))]
    ]
    for key, measure in MEASURES.items():
        if key in scores["mle"] or any(key in gains[name] for name in differences):
            row = [measure.label, *(measure.cell(column.get(key)) for column in scores.values())]
            for gain in (gains[name].get(key) for name in differences):
                row += [measure.cell(gain, signed=True), format_p_value(gain.p) if gain else ""]
            rows.append(row)
    return rows


def curves(comparison: Comparison) -> Rows:
    keys = [key for key in MEASURES if key in next(iter(comparison.curve("mle").values()))]
    rows = [["", "temperature", *(MEASURES[key].label for key in keys)]]
    for name in comparison.results:
        for temperature, scores in comparison.curve(name).items():
            decoding = (
                "" if name == "people" else f"{temperature:g}" if temperature else "no sampling"
            )
            rows.append([COLUMNS[name], decoding, *(MEASURES[k].cell(scores.get(k)) for k in keys)])
    return rows


def choices(comparison: Comparison) -> Rows:
    """Tabulates the candidate that each model chooses, for cloze items that have no answers."""
    columns = {
        f"{COLUMNS[name]} chooses (combined)": results[0].choices["combined"]
        for name, results in comparison.results.items()
        if results[0].choices
    }
    rows = enumerate(zip(*columns.values(), strict=True), start=1)
    return [["item", *columns], *([str(n), *map(str, row)] for n, row in rows)] if columns else []


def notes(comparison: Comparison) -> list[str]:
    """Says what the metrics were measured on, and what went wrong in training."""
    conditions = comparison.conditions
    lines = [
        f"On {conditions.test_stories} test stories, which chose no checkpoint. Brackets are 95% "
        "intervals, and each p is of a paired test, uncorrected for the number of rows.",
        f"The embedding space is {without_folders(conditions.space)}.",
        f"The judge is {without_folders(conditions.judge)}, on the first "
        f"{conditions.curve_stories} test stories."
        if conditions.judge
        else "No judge was asked. --judge adds coherence, which then decides the verdict.",
    ]
    if conditions.judge and not comparison.is_judged:
        lines.append("This evaluation was saved without coherence. `evaluate --judge` adds it.")
    if conditions.cloze:
        lines.append(
            f"Cloze, distinct-n, self-BLEU and length are on the {conditions.cloze_items} items of "
            f"{conditions.cloze}."
        )
    for run, _ in comparison.with_role("adversarial", "control"):
        results = run.results["adversarial"]
        kept = f"kept step {results['kept_step']:.0f} of {results['steps']:.0f}."
        rewards = (_reward_note(name, results) for name in own_reward_names(results))
        lines.append(" ".join([printable(run.path.name), kept, *rewards, *run.metrics.problems()]))
    if "untuned" in comparison.results:
        lines.append(
            "The untuned model's endings are cut after one sentence, and its perplexity is not "
            "charged for stopping there."
        )
    return lines


def _reward_note(name: str, results: Mapping[str, float]) -> str:
    """Quotes training's own measurement, since evaluation never runs a user's reward function."""
    before, after, high = (results[f"reward/{name}{end}"] for end in ("_before", "", "_high"))
    was, now, margin = (format_number(value, ".3f") for value in (before, after, high - after))
    return (
        f"On sampled endings to the test stories, its reward '{printable(name)}' went from "
        f"{was} to {now} (± {margin})."
    )
