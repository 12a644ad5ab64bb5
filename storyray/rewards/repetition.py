"""Measures how much of an ending only repeats its context, or itself."""

from collections.abc import Sequence

from storyray.data.tokenizer import words_of

REPETITION_FEATURES = 9


def repetition_features(context: str, endings: Sequence[str]) -> list[list[float]]:
    """Returns each ending's length, and what it copies and repeats. Hidden states hide these."""
    story = _words(context)
    known = {order: set(_ngrams(story, order)) for order in (1, 2, 3, 4)}
    rows = []
    for words in map(_words, endings):
        size, grams = max(len(words), 1), {order: _ngrams(words, order) for order in known}
        copied = [sum(gram in known[n] for gram in grams[n]) / max(len(grams[n]), 1) for n in known]
        repeated = [min(len(grams[n]) - len(set(grams[n])), 3) for n in (1, 2)]
        all_old = set(grams[1]) <= known[1]
        rows.append([min(size, 24) / 8, 1 / max(size, 3), float(all_old), *copied, *repeated])
    return rows


def _words(text: str) -> list[str]:
    return [word for word in words_of(text) if word[0].isalnum()]


def _ngrams(words: Sequence[str], order: int) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + order]) for start in range(len(words) - order + 1)]
