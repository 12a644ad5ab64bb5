"""Closeness: the metric of endings that picks checkpoints, ranks sweeps and decides verdicts."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from storyray.data.tokenizer import words_of
from storyray.data.word_vectors import Vectors
from storyray.endings.evaluation.text_metrics import ngrams
from storyray.evaluation.estimates import Estimate

Words = Sequence[str]
Stories = Sequence[Sequence[str]]

_COPIED_NGRAM, _REPEATED_NGRAM = 4, 2  # people often copy and repeat shorter n-grams
_USUAL_LENGTH = 0.9  # the quantile of the human endings' lengths past which an ending is padded
_WORDS_PER_NEW_WORD = 5  # how many of an ending's words each new one can justify
_WASTE_PENALTY = 0.25


class Space(Protocol):
    """Anything that embeds texts."""

    @property
    def name(self) -> str: ...

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Returns one vector for each text, [N, D]."""


def unit_vectors(space: Space, texts: Sequence[str]) -> Vectors:
    """Embeds texts as unit vectors. A text with no known word gets zeros."""
    vectors = space.embed(texts)
    unit: Vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return unit


def closeness(space: Space, endings: Sequence[str], stories: Stories) -> Estimate:
    """Measures how well `endings` predict what the human endings of `stories` add to a context.

    Only words that the context lacks are compared, so copying earns nothing. The wasted share of
    an ending earns a fixed penalty in place of its similarity. That puts a degenerate model
    below even a weak model, whose similarity is about 0.
    """
    contexts = [words_of(" ".join(story[:-1])) for story in stories]
    generated, human = list(map(words_of, endings)), [words_of(story[-1]) for story in stories]
    usual_length = float(np.quantile(list(map(len, human)), _USUAL_LENGTH))
    max_lengths = [max(usual_length, len(words)) for words in human]
    useful = _useful_shares(generated, contexts, max_lengths)
    new_generated = [" ".join(words) for words in map(_new_words, generated, contexts)]
    new_human = [" ".join(words) for words in map(_new_words, human, contexts)]
    similarity = _centred_cosines(space, new_generated, new_human)
    return Estimate.mean(useful * similarity - _WASTE_PENALTY * (1 - useful), limits=(-1, 1))


def closeness_v1(space: Space, endings: Sequence[str], stories: Stories) -> Estimate:
    """Measures closeness on whole endings, which a copy can win. Format-1 runs resume with it."""
    return Estimate.mean(_centred_cosines(space, endings, [story[-1] for story in stories]))


def _centred_cosines(space: Space, texts: Sequence[str], references: Sequence[str]) -> Vectors:
    """Compares each text with its own reference, after taking away each side's mean direction."""
    left, right = unit_vectors(space, texts), unit_vectors(space, references)
    cosines: Vectors = ((left - left.mean(0)) * (right - right.mean(0))).sum(1)
    return cosines


def _useful_shares(
    endings: Sequence[Words], contexts: Sequence[Words], max_lengths: Sequence[float]
) -> NDArray[np.float64]:
    """Returns the share of each ending that is not wasted, divided by its number of copies."""
    shares, kept_words = [], []
    for ending, context, max_length in zip(endings, contexts, max_lengths, strict=True):
        kept = list(compress(ending, ~_wasted(ending, context, max_length)))
        justified = _WORDS_PER_NEW_WORD * len(_new_words(kept, context))
        shares.append(min(len(kept), justified) / max(len(ending), 1))
        kept_words.append(tuple(word for word in kept if word[0].isalnum()))
    uses = Counter(kept_words)
    return np.array([share / uses[words] for share, words in zip(shares, kept_words, strict=True)])


def _wasted(ending: Words, context: Words, max_length: float) -> NDArray[np.bool_]:
    """Marks the words that copy the context, repeat the ending, or come past `max_length`."""
    wasted = np.arange(len(ending)) >= max_length
    copyable, seen = set(ngrams(context, _COPIED_NGRAM)), set[tuple[str, ...]]()
    for start, ngram in enumerate(ngrams(ending, _COPIED_NGRAM)):
        wasted[start : start + _COPIED_NGRAM] |= ngram in copyable
    for start, ngram in enumerate(ngrams(ending, _REPEATED_NGRAM)):
        wasted[start : start + _REPEATED_NGRAM] |= ngram in seen
        seen.add(ngram)
    return wasted


def _new_words(ending: Words, context: Words) -> list[str]:
    known = set(context)
    return [word for word in dict.fromkeys(ending) if word[0].isalnum() and word not in known]
