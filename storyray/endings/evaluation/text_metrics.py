"""Metrics of a set of endings, computed on lower-cased words and punctuation marks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from storyray.data.tokenizer import words_of
from storyray.evaluation.estimates import NON_NEGATIVE, UNIT, Estimate, Sums

_ORDERS = (1, 2, 3, 4)
_NO_MATCH = 0.1  # BLEU's count for an order with no match (Chen and Cherry 2014, method 1)
_COPIED_SHARE = 0.8


def ngrams(words: Sequence[str], order: int) -> list[tuple[str, ...]]:
    # Training uses this, and nltk would add a second to the start of each of its processes.
    return [tuple(words[start : start + order]) for start in range(len(words) - order + 1)]


def length(endings: Sequence[str]) -> Estimate:
    return Estimate.mean([len(words_of(ending)) for ending in endings], NON_NEGATIVE)


def distinct(endings: Sequence[str], order: int) -> Estimate:
    """Returns distinct-n: different n-grams over the number of words (Li et al. 2018, Table 4)."""
    tokenized = [words_of(ending) for ending in endings]
    grams = [set(ngrams(words, order)) for words in tokenized]
    frequency = Counter(gram for own in grams for gram in own)
    # Leaving a story out loses only the n-grams that it alone has.
    shared = sum(count > 1 for count in frequency.values())
    rows = [
        (sum(frequency[gram] == 1 for gram in own), len(words))
        for own, words in zip(grams, tokenized, strict=True)
    ]
    return Estimate.of_sums(lambda sums: (shared + sums[0]) / np.maximum(sums[1], 1), rows, UNIT)


def bleu(endings: Sequence[str], references: Sequence[str]) -> Estimate:
    """Returns corpus BLEU-4, from 0 to 1, with one reference for each ending."""
    from nltk.translate.bleu_score import modified_precision  # slow to import

    rows = []
    for ending, reference in zip(map(words_of, endings), map(words_of, references), strict=True):
        matches = [modified_precision([reference], ending, order).numerator for order in _ORDERS]
        rows.append(_bleu_counts(matches, len(ending), len(reference)))
    return Estimate.of_sums(_bleu_from_counts, rows, UNIT)


def self_bleu(endings: Sequence[str]) -> Estimate:
    """Returns the mean BLEU-4 of each ending against all the others (Zhu et al. 2018).

    Lower is more diverse. The interval treats the other endings as fixed.
    """
    # nltk recounts every reference for each ending, which is quadratic. This counts each once.
    tokenized = [words_of(ending) for ending in endings]
    grams = [[Counter(ngrams(words, order)) for order in _ORDERS] for words in tokenized]
    top_two: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0, 0])
    for gram, count in (item for own in grams for counts in own for item in counts.items()):
        top_two[gram] = sorted([*top_two[gram], count])[1:]
    lengths, rows = Counter(map(len, tokenized)), []
    for size, own in zip(map(len, tokenized), grams, strict=True):
        # Clipping at the second-highest count is the same as clipping at the others' highest.
        matches = [sum(min(n, top_two[gram][0]) for gram, n in counts.items()) for counts in own]
        others = lengths - Counter([size])
        nearest = min(((abs(other - size), other) for other in others), default=(0, 0))[1]
        rows.append(_bleu_counts(matches, size, nearest))
    return Estimate.mean(_bleu_from_counts(np.array(rows, float).T), UNIT)


def copied_from_context(endings: Sequence[str], contexts: Sequence[Sequence[str]]) -> Estimate:
    """Returns the share of endings of which 80% or more is one passage of their context."""
    copies = []
    for ending, context in zip(map(words_of, endings), contexts, strict=True):
        matcher = SequenceMatcher(None, words_of(" ".join(context)), ending, autojunk=False)
        copies.append(matcher.find_longest_match().size >= _COPIED_SHARE * max(len(ending), 1))
    return Estimate.share(copies)


def _bleu_counts(matches: Sequence[int], size: int, reference: int) -> list[int]:
    return [*matches, *(max(size - order + 1, 1) for order in _ORDERS), size, reference]


def _bleu_from_counts(sums: Sums) -> Sums:
    """Computes BLEU for many sets of counts at once, as the jackknife needs."""
    matches, totals, (size, reference) = np.split(sums, [len(_ORDERS), 2 * len(_ORDERS)])
    precision = np.log(np.maximum(matches, _NO_MATCH) / totals).mean(0)
    brevity = np.minimum(0, 1 - reference / np.maximum(size, 1))
    return np.where(matches[0] > 0, np.exp(precision + brevity), 0)
