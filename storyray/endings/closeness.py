"""Closeness: the measure of endings that picks checkpoints, ranks sweeps and decides verdicts."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from storyray.data.tokenizer import words_of
from storyray.data.word_vectors import Vectors
from storyray.evaluation.estimates import Estimate

Words = Sequence[str]
Stories = Sequence[Sequence[str]]

_COPIED_RUN, _REPEATED_RUN = 4, 2  # words in a row; people often write shorter runs
_USUAL_LENGTH = 0.9  # the quantile of the human endings' lengths past which an ending is padded
_WORDS_PER_NEW_WORD = 5  # how many of an ending's words each new one can justify
_WASTE_PENALTY = 0.25


class Space(Protocol):
    """Anything that embeds texts."""

    @property
    def name(self) -> str: ...

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Returns one vector for each text, [N, D]."""


def directions(space: Space, texts: Sequence[str]) -> Vectors:
    """Embeds texts as unit vectors. A text with no known word gets zeros."""
    vectors = space.embed(texts)
    unit: Vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return unit


def closeness(space: Space, endings: Sequence[str], stories: Stories) -> Estimate:
    """Measures how well `endings` predict what the human endings of `stories` add to a context.

    Only words that the context lacks are compared, so copying earns nothing. The wasted share of
    an ending earns a fixed penalty in place of its similarity. That puts a degenerate writer
    below even a weak model, whose similarity is about 0.
    """
    contexts = [words_of(" ".join(story[:-1])) for story in stories]
    written, human = list(map(words_of, endings)), [words_of(story[-1]) for story in stories]
    usual_length = float(np.quantile(list(map(len, human)), _USUAL_LENGTH))
    max_lengths = [max(usual_length, len(words)) for words in human]
    useful = _useful_shares(written, contexts, max_lengths)
    ours, theirs = (list(map(" ".join, map(_new_words, e, contexts))) for e in (written, human))
    similarity = _centred_cosines(space, ours, theirs)
    return Estimate.mean(useful * similarity - _WASTE_PENALTY * (1 - useful), limits=(-1, 1))


def closeness_v1(space: Space, endings: Sequence[str], stories: Stories) -> Estimate:
    """Closeness over whole endings, which a copy can win. Only format 1 resumes with it."""
    return Estimate.mean(_centred_cosines(space, endings, [story[-1] for story in stories]))


def _centred_cosines(space: Space, texts: Sequence[str], references: Sequence[str]) -> Vectors:
    """Compares each text with its own reference, after taking away each side's mean direction."""
    ours, theirs = directions(space, texts), directions(space, references)
    cosines: Vectors = ((ours - ours.mean(0)) * (theirs - theirs.mean(0))).sum(1)
    return cosines


def _useful_shares(
    endings: Sequence[Words], contexts: Sequence[Words], max_lengths: Sequence[float]
) -> NDArray[np.float64]:
    """Returns the share of each ending that is not wasted. Equal endings split one share."""
    shares, remains = [], []
    for ending, context, max_length in zip(endings, contexts, max_lengths, strict=True):
        kept = list(compress(ending, ~_wasted(ending, context, max_length)))
        justified = _WORDS_PER_NEW_WORD * len(_new_words(kept, context))
        shares.append(min(len(kept), justified) / max(len(ending), 1))
        remains.append(tuple(word for word in kept if word[0].isalnum()))
    uses = Counter(remains)
    return np.array([share / uses[words] for share, words in zip(shares, remains, strict=True)])


def _wasted(ending: Words, context: Words, max_length: float) -> NDArray[np.bool_]:
    """Marks the words that copy the context, repeat the ending, or come past `max_length`."""
    wasted = np.arange(len(ending)) >= max_length
    copyable, seen = set(_runs(context, _COPIED_RUN)), set[tuple[str, ...]]()
    for start, run in enumerate(_runs(ending, _COPIED_RUN)):
        wasted[start : start + _COPIED_RUN] |= run in copyable
    for start, run in enumerate(_runs(ending, _REPEATED_RUN)):
        wasted[start : start + _REPEATED_RUN] |= run in seen
        seen.add(run)
    return wasted


def _new_words(ending: Words, context: Words) -> list[str]:
    known = set(context)
    return [word for word in dict.fromkeys(ending) if word[0].isalnum() and word not in known]


def _runs(words: Words, size: int) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
