"""Divides stories into training, validation and test sets, so that no context is in two."""

import hashlib
import re
import string
import unicodedata
from array import array
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from storyray.errors import StoryrayError

SPLITS = ("validation", "test", "training", "spare validation", "spare test")
"""One story of a held-out context is scored. Its others are spare: neither scored nor learned."""
VALIDATION, TEST, TRAINING, SPARE_VALIDATION, SPARE_TEST = range(len(SPLITS))

_ASCII_SIGNS = f"{string.punctuation} ".encode()
_OTHER_SIGNS = re.compile(r"[^\w\x00-\x7f]+")


def split_by_context(
    stories: Iterable[Sequence[str]], held_out: int, name: str
) -> NDArray[np.int64]:
    """Returns each story's index into SPLITS, which does not depend on the order of the stories.

    The contexts with the lowest hashes are held out. Scoring one story of each keeps the scored
    stories independent, which every interval and p-value assumes.
    """
    contexts, wholes = _hash_stories(stories)
    _, group, sizes = np.unique(contexts, return_inverse=True, return_counts=True)
    if len(sizes) < 3:
        raise StoryrayError(
            f"{name}: its {len(group)} stories have only {len(sizes)} different "
            f"context{'s' * (len(sizes) != 1)}. Training needs at least 3, since two are held out "
            "with all their endings. A context is all of a story but its last sentence."
        )
    per_side = max(1, min(held_out, len(sizes) // 20))
    # A context with very many endings is trained on, or holding it out would waste the data.
    # More than half of the contexts are within this bound, so there are always enough.
    eligible = np.flatnonzero(sizes <= 2 * len(group) / min(len(sizes), 20 * per_side))
    sides = np.full(len(sizes), TRAINING)
    sides[eligible[:per_side]], sides[eligible[per_side : 2 * per_side]] = VALIDATION, TEST
    split: NDArray[np.int64] = sides[group]
    rows = np.flatnonzero(split != TRAINING)
    rows = rows[np.lexsort((wholes[rows], group[rows]))]
    split[rows[1:][np.diff(group[rows]) == 0]] += SPARE_VALIDATION - VALIDATION
    return split


def _hash_stories(
    stories: Iterable[Sequence[str]],
) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Returns the hash of the shortest context that opens each story, and that of its whole text.

    Every sentence is learned from those before it, so a story that goes on from another's context
    would teach an ending to that context. The two must stay together.
    """
    digests, lengths = bytearray(), array("q")
    for story in stories:
        digest = hashlib.blake2b(digest_size=8)
        for sentence in story:
            digest.update(_letters(sentence))
            digests += digest.digest()
        lengths.append(len(story))
    prefixes, ends = np.frombuffer(digests, "<u8"), np.cumsum(lengths, dtype=np.int64)
    contexts, first = np.sort(prefixes[ends - 2]), ends - lengths
    unmatched = np.arange(len(first))
    while len(unmatched):  # one sentence further each time, and at most to the story's own context
        hashes = prefixes[first[unmatched]]
        unmatched = unmatched[contexts.take(contexts.searchsorted(hashes), mode="clip") != hashes]
        first[unmatched] += 1
    return prefixes[first], prefixes[ends - 1]


def _letters(sentence: str) -> bytes:
    """Drops case, accents, spaces and punctuation. A sentence of emoji alone keeps its emoji."""
    text = unicodedata.normalize("NFKD", sentence).casefold()
    if not text.isascii() and any(map(str.isalnum, text)):
        text = _OTHER_SIGNS.sub("", text)
    elif not text.isascii():
        text = "".join(sign for sign in text if unicodedata.category(sign).startswith("S"))
    return text.encode().translate(None, _ASCII_SIGNS)
