"""Measures of a set of endings, on lower-cased words and punctuation marks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from storyray.data.tokenizer import words_of
from storyray.evaluation.estimates import NON_NEGATIVE, UNIT, Estimate, Sums

Grams = Counter[tuple[str, ...]]

_ORDERS = (1, 2, 3, 4)
_NO_MATCH = 0.1  # BLEU's count for an order with no match (Chen and Cherry 2014, method 1)
_COPIED = 0.8


def length(endings: Sequence[str]) -> Estimate:
    return Estimate.mean([len(words_of(ending)) for ending in endings], NON_NEGATIVE)


def distinct(endings: Sequence[str], order: int) -> Estimate:
    """Different n-grams over the number of words written (Li et al. 2018, Table 4)."""
    words = [words_of(ending) for ending in endings]
    grams = [set(_grams(each, order)) for each in words]
    holders = Counter(gram for each in grams for gram in each)
    # Leaving a story out loses only the n-grams that it alone has.
    shared = sum(count > 1 for count in holders.values())
    rows = [
        (sum(holders[gram] == 1 for gram in own), len(each))
        for own, each in zip(grams, words, strict=True)
    ]
    return Estimate.of_sums(lambda sums: (shared + sums[0]) / np.maximum(sums[1], 1), rows, UNIT)


def bleu(endings: Sequence[str], references: Sequence[str]) -> Estimate:
    """Corpus BLEU-4, from 0 to 1, with one reference for each ending."""
    rows = []
    for ours, theirs in zip(map(words_of, endings), map(words_of, references), strict=True):
        matches = [(_grams(ours, order) & _grams(theirs, order)).total() for order in _ORDERS]
        rows.append(_bleu_counts(matches, len(ours), len(theirs)))
    return Estimate.of_sums(_bleu, rows, UNIT)


def self_bleu(endings: Sequence[str]) -> Estimate:
    """The mean BLEU-4 of an ending against all the others (Zhu et al. 2018). Lower is more varied.

    Its interval takes the others as fixed.
    """
    words = [words_of(ending) for ending in endings]
    grams = [[_grams(each, order) for order in _ORDERS] for each in words]
    top_two: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0, 0])
    for gram, count in (item for each in grams for own in each for item in own.items()):
        top_two[gram] = sorted([*top_two[gram], count])[1:]
    lengths, rows = Counter(map(len, words)), []
    for each, own in zip(words, grams, strict=True):
        # The most that another ending has is the runner-up, or else no less than this one has.
        matches = [sum(min(n, top_two[gram][0]) for gram, n in part.items()) for part in own]
        others = lengths - Counter([len(each)])
        nearest = min(((abs(other - len(each)), other) for other in others), default=(0, 0))[1]
        rows.append(_bleu_counts(matches, len(each), nearest))
    return Estimate.mean(_bleu(np.array(rows, float).T), UNIT)


def copied_from_context(endings: Sequence[str], contexts: Sequence[Sequence[str]]) -> Estimate:
    """The share of endings of which four fifths or more is one passage of their context."""
    copies = []
    for ending, context in zip(map(words_of, endings), contexts, strict=True):
        matcher = SequenceMatcher(None, words_of(" ".join(context)), ending, autojunk=False)
        copies.append(matcher.find_longest_match().size >= _COPIED * max(len(ending), 1))
    return Estimate.share(copies)


def _grams(words: Sequence[str], order: int) -> Grams:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def _bleu_counts(matches: Sequence[int], written: int, reference: int) -> list[int]:
    return [*matches, *(max(written - order + 1, 1) for order in _ORDERS), written, reference]


def _bleu(sums: Sums) -> Sums:
    matches, totals, (written, reference) = np.split(sums, [len(_ORDERS), 2 * len(_ORDERS)])
    precision = np.log(np.maximum(matches, _NO_MATCH) / totals).mean(0)
    brevity = np.minimum(0, 1 - reference / np.maximum(written, 1))
    return np.where(matches[0] > 0, np.exp(precision + brevity), 0)
