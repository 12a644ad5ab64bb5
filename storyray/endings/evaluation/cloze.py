"""The Story Cloze Test: choosing the right one of two endings. No method here sees a label."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from storyray.data.incomplete import Incomplete, leave_out
from storyray.data.reading import read_stories
from storyray.data.seen_sentences import SeenSentences
from storyray.data.sources import Data
from storyray.data.story import Story
from storyray.data.tokenizer import words_predicted
from storyray.data.word_vectors import WordSpace
from storyray.endings.closeness import Space, unit_vectors
from storyray.endings.inference import EndingModel
from storyray.errors import StoryrayError
from storyray.evaluation.estimates import Estimate

log = logging.getLogger(__name__)

Margins = NDArray[np.float64]
"""For each item, by how much a method prefers the first candidate to the second."""

COMBINED = {"evidence": 2, "generation": 1, "finality": 1}
COMBINED_IF_PRETRAINED = {"evidence": 4, "likelihood": 2, "generation": 1, "finality": 1}
"""Each method's weight in the vote. A small LSTM's likelihood is mostly noise, so it has none."""

_MAX_EVIDENCE = 1.0


def read_cloze(data: Data) -> list[Story]:
    """Reads cloze items. If any has its answer, those that have none are left out."""
    items = list(read_stories(data))
    for item in items:
        if not item.candidates:
            raise StoryrayError(
                f"{item.origin}: this is a plain story. A cloze item has two endings to it."
            )
    if all(item.answer is None for item in items):
        return items
    checked = (
        item if item.answer else Incomplete(f"{item.origin}: the answer is missing")
        for item in items
    )
    return list(leave_out(checked, "items that have no answer", "Other items have one."))


def warn_of_leaks(items: Sequence[Story], seen: SeenSentences) -> None:
    if leaked := sum(bool(seen.has(item.sentences).all()) for item in items):
        log.warning(
            f"The training stories hold every context sentence of {leaked} of the {len(items)} "
            "cloze items, so the cloze accuracies may flatter the models."
        )


def margins(
    model: EndingModel,
    items: Sequence[Story],
    endings: Sequence[str],
    space: Space,
    words: WordSpace,
) -> dict[str, Margins]:
    """Returns each method's margins. `endings` are the model's own, for the items' contexts."""
    stories = [(*item.sentences, ending) for item in items for ending in item.candidates]
    texts = [story[-1] for story in stories]
    conditional, unconditional = model.log_probs(stories), model.log_probs([text] for text in texts)
    ratios = [
        with_context - without
        for with_context, without in zip(conditional, unconditional, strict=True)
    ]
    candidates = unit_vectors(space, texts)

    def similarity(to: Sequence[str]) -> Margins:
        cosines: Margins = (unit_vectors(space, to).repeat(2, axis=0) * candidates).sum(1)
        return cosines

    scores: dict[str, NDArray[np.floating]] = {
        "generation": similarity(endings),
        "likelihood": _sums(conditional) / [words_predicted(text) for text in texts],
        "ratio": _sums(ratios),
        # The ratios are clipped, or one copied name would outweigh the rest of the sentence.
        "evidence": _sums(ratio.clamp(-_MAX_EVIDENCE, _MAX_EVIDENCE) for ratio in ratios),
        "context": similarity([" ".join(item.sentences) for item in items]),
        "stranger": similarity([endings[-1], *endings[:-1]]),
        "finality": words.finality(texts),
    }
    if model.has_discriminator:
        scores["discriminator"] = model.human_log_odds(stories).numpy()
    by_method = {name: (s[::2] - s[1::2]).astype(np.float64) for name, s in scores.items()}
    votes = COMBINED_IF_PRETRAINED if model.is_pretrained else COMBINED
    return by_method | {"combined": combined(by_method, votes)}


def combined(by_method: Mapping[str, Margins], votes: Mapping[str, int]) -> Margins:
    """Returns the weighted sum of the methods' margins, each divided by its root mean square."""
    voters = np.array([by_method[name] for name in votes])
    scales = np.sqrt((voters**2).mean(1, keepdims=True)).clip(min=1e-12)
    total: Margins = list(votes.values()) @ (voters / scales)
    return total


def accuracy(preferred: Margins, items: Sequence[Story]) -> Estimate:
    """Scores a method's choices. A tie earns half, so the candidates' order does not matter."""
    right = np.array([1 if item.answer == 1 else -1 for item in items])
    return Estimate.share((1 + np.sign(preferred) * right) / 2)


def _sums(rows: Iterable[Tensor]) -> Margins:
    return np.array([float(row.sum()) for row in rows])
