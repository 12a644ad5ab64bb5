"""Closeness: the metric of endings that picks checkpoints and ranks sweeps, with no judge."""

from collections import Counter
from collections.abc import Sequence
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
_STOCK_ENDING = 0.05  # the share of the stories that may get the same new words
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


def new_word_vectors(space: Space, endings: Sequence[str], contexts: Sequence[str]) -> Vectors:
    """Embeds the words of each ending that its context lacks, as unit vectors."""
    words = map(_new_words, map(words_of, endings), map(words_of, contexts))
    return unit_vectors(space, [*map(" ".join, words)])


def closeness(space: Space, endings: Sequence[str], stories: Stories) -> Estimate:
    """Measures how well `endings` predict what the human endings of `stories` add to a context.

    Only words that the context lacks are compared, so copying earns nothing. The wasted share of
    an ending earns a fixed penalty in place of its similarity. That puts a degenerate model
    below even a weak model, whose similarity is about 0.
    """
    contexts = [words_of(" ".join(story[:-1])) for story in stories]
    generated, human = list(map(words_of, endings)), [words_of(story[-1]) for story in stories]
    new_generated, new_human = (list(map(_new_words, e, contexts)) for e in (generated, human))
    similarity = _centred_cosines(
        space, [*map(" ".join, new_generated)], [*map(" ".join, new_human)]
    )

    lengths = np.array(list(map(len, human)))
    max_lengths = lengths.clip(min=np.quantile(lengths, _USUAL_LENGTH))
    wasted = np.array(list(map(_wasted_words, generated, contexts, max_lengths)))
    # Dividing by the ending's own length would let padding dilute the waste.
    useful = (1 - wasted / lengths.mean()).clip(min=0) * list(map(bool, new_generated))
    allowed_copies = _copies(new_human).clip(min=_STOCK_ENDING * len(stories))
    useful *= (allowed_copies / _copies(new_generated)).clip(max=1)
    return Estimate.mean(useful * similarity - _WASTE_PENALTY * (1 - useful), limits=(-1, 1))


def closeness_v1(space: Space, endings: Sequence[str], stories: Stories) -> Estimate:
    """Measures closeness on whole endings, which a copy can win. Format-1 runs resume with it."""
    return Estimate.mean(_centred_cosines(space, endings, [story[-1] for story in stories]))


def _centred_cosines(space: Space, texts: Sequence[str], references: Sequence[str]) -> Vectors:
    """Compares each text with its own reference, after taking away each side's mean direction."""
    left, right = unit_vectors(space, texts), unit_vectors(space, references)
    cosines: Vectors = ((left - left.mean(0)) * (right - right.mean(0))).sum(1)
    return cosines


def _copies(new_words: Sequence[Words]) -> NDArray[np.int64]:
    """Counts, for each ending, the endings that add the same set of words to their context."""
    counts = Counter(map(frozenset, new_words))
    return np.array([counts[frozenset(words)] for words in new_words])


def _wasted_words(ending: Words, context: Words, max_length: float) -> int:
    """Counts the words that are copied, repeated or past `max_length`, or that add too little."""
    wasted = np.arange(len(ending)) >= max_length
    copyable, seen = set(ngrams(context, _COPIED_NGRAM)), set[tuple[str, ...]]()
    for start, ngram in enumerate(ngrams(ending, _COPIED_NGRAM)):
        wasted[start : start + _COPIED_NGRAM] |= ngram in copyable
    for start, ngram in enumerate(ngrams(ending, _REPEATED_NGRAM)):
        wasted[start : start + _REPEATED_NGRAM] |= ngram in seen
        seen.add(ngram)
    justified = _WORDS_PER_NEW_WORD * len(_new_words(ending, context))
    return max(int(wasted.sum()), len(ending) - justified)


def _new_words(ending: Words, context: Words) -> list[str]:
    known = set(context)
    return [word for word in dict.fromkeys(ending) if word[0].isalnum() and word not in known]
