"""A comparison as rows of text, for the terminal and for the report."""

from collections.abc import Mapping

from storyray.config.section import without_folders
from storyray.data.story import printable
from storyray.endings.evaluation.comparison import Comparison
from storyray.evaluation.tables import (
    Measure,
    Rows,
    format_number,
    own_reward_names,
    p_value,
)

MEASURES = {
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


def figures(comparison: Comparison) -> Rows:
    scores, gains = comparison.scores, comparison.gains
    titles = _DIFFERENCES if "adversarial" in gains else {"control": "control - MLE"}
    differences = [name for name in titles if name in gains]
    rows = [
        ["", *(COLUMNS[n] for n in scores), *(t for n in differences for t in (titles[n], "p"))]
    ]
    for key, measure in MEASURES.items():
        if key in scores["mle"]:
            row = [measure.label, *(measure.cell(column.get(key)) for column in scores.values())]
            for gain in (gains[name].get(key) for name in differences):
                row += [measure.cell(gain, signed=True), p_value(gain.p) if gain else ""]
            rows.append(row)
    return rows


def curves(comparison: Comparison) -> Rows:
    keys = [key for key in MEASURES if key in next(iter(comparison.curve("mle").values()))]
    rows = [["", "temperature", *(MEASURES[key].label for key in keys)]]
    for name in comparison.measured:
        for temperature, scores in comparison.curve(name).items():
            how = "" if name == "people" else f"{temperature:g}" if temperature else "no sampling"
            rows.append([COLUMNS[name], how, *(MEASURES[k].cell(scores.get(k)) for k in keys)])
    return rows


def choices(comparison: Comparison) -> Rows:
    """For cloze items that have no answers: the candidate that each model chooses."""
    made = {
        f"{COLUMNS[name]} chooses (combined)": each[0].choices["combined"]
        for name, each in comparison.measured.items()
        if each[0].choices
    }
    rows = enumerate(zip(*made.values(), strict=True), start=1)
    return [["item", *made], *([str(n), *map(str, row)] for n, row in rows)] if made else []


def notes(comparison: Comparison) -> list[str]:
    """What the figures were measured on, and what went wrong in training."""
    given = comparison.conditions
    lines = [
        f"On {given.test_stories} test stories, which chose no checkpoint. Brackets are 95% "
        "intervals, and each p is of a paired test, uncorrected for the number of rows.",
        f"The embedding space is {without_folders(given.space)}.",
        f"The judge is {without_folders(given.judge)}, on the first {given.curve_stories} test "
        "stories."
        if given.judge
        else "No judge was asked. --judge adds fluency and relevance, which must then agree.",
    ]
    if given.cloze:
        lines.append(
            f"Cloze, distinct-n, self-BLEU and length are on the {given.cloze_items} items of "
            f"{given.cloze}."
        )
    for entry in comparison.entries:
        if entry.role != "mle":
            done = entry.run.results["adversarial"]
            problems = "".join(f" {trouble}" for trouble in entry.run.metrics.problems())
            steered = "".join(_steering(name, done) for name in own_reward_names(done))
            lines.append(
                f"{printable(entry.run.path.name)} kept step {done['kept_step']:.0f} of "
                f"{done['steps']:.0f}.{steered}{problems}"
            )
    if "untuned" in comparison.measured:
        lines.append(
            "The untuned model's endings are cut after one sentence, and its perplexity is not "
            "charged for stopping there."
        )
    return lines


def _steering(name: str, done: Mapping[str, float]) -> str:
    """As training measured it, since evaluation never runs a reward that a run's settings name."""
    before, after, high = (done[f"reward/{name}{end}"] for end in ("_before", "", "_high"))
    was, now, margin = (format_number(each, ".3f") for each in (before, after, high - after))
    return (
        f" On sampled endings to the test stories, its reward '{printable(name)}' went from "
        f"{was} to {now} (± {margin})."
    )
