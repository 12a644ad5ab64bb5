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
    stories: Iterable[Sequence[str]], held_out: int, name: str, given: Sequence[int] = ()
) -> NDArray[np.int64]:
    """Returns each story's index into SPLITS, which does not depend on the order of the stories.

    `given` has the data's own index for each story, by the time that all have been read. A
    held-out set that it lacks is made of the contexts with the lowest hashes. Scoring one story of
    each context keeps the scored stories independent, which every interval and p-value assumes.
    """
    contexts, wholes = _hash_stories(stories)
    own = np.asarray(given) if len(given) else np.full(len(contexts), TRAINING)
    _, group, sizes = np.unique(contexts, return_inverse=True, return_counts=True)
    sides = np.full(len(sizes), TRAINING)
    for side in (VALIDATION, TEST):
        sides[group[own == side]] = side
    lacking = [side for side in (VALIDATION, TEST) if side not in sides]
    free = np.flatnonzero(sides == TRAINING)
    if len(free) <= len(lacking):
        outside = " outside its own held-out sets" * (len(free) < len(sizes))
        raise StoryrayError(
            f"{name}: its {len(group)} stories have only {len(free)} different "
            f"context{'s' * (len(free) != 1)}{outside}. Training needs one, and validation and "
            "test each need another. A context is all of a story but its ending."
        )
    per_side = _held_out_size(held_out, len(free))
    # A context with very many endings is trained on, or holding it out would waste the data.
    # More than half of the contexts are within this bound, so there are always enough.
    eligible = free[sizes[free] <= 2 * sizes[free].sum() / min(len(free), 20 * per_side)]
    for place, side in enumerate(lacking):
        sides[eligible[place * per_side : (place + 1) * per_side]] = side
    split: NDArray[np.int64] = sides[group]
    for side, spare in ((VALIDATION, SPARE_VALIDATION), (TEST, SPARE_TEST)):
        rows = np.flatnonzero(split == side)
        rows = rows[np.lexsort((wholes[rows], own[rows] != side, group[rows]))]
        scored = rows[np.diff(group[rows], prepend=-1) != 0][:held_out]
        split[rows] = spare
        split[scored] = side
    return split


def _held_out_size(wanted: int, contexts: int) -> int:
    """Takes up to a tenth of the contexts, or up to a fifth if that gives no more than 100."""
    return max(1, min(wanted, max(contexts // 10, min(contexts // 5, 100))))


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
        for letters in _letters_of(story):
            digest.update(letters)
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


def _letters_of(story: Sequence[str]) -> Iterable[bytes]:
    """Applies `_letters` to each sentence, and to all at once where they are ASCII."""
    if (text := "\n".join(story)).isascii():
        return text.encode().lower().translate(None, _ASCII_SIGNS).split(b"\n")
    return map(_letters, story)


def _letters(sentence: str) -> bytes:
    """Drops case, accents, spaces and punctuation. A sentence of emoji alone keeps its emoji."""
    text = unicodedata.normalize("NFKD", sentence).casefold()
    if not text.isascii() and any(map(str.isalnum, text)):
        text = _OTHER_SIGNS.sub("", text)
    elif not text.isascii():
        text = "".join(sign for sign in text if unicodedata.category(sign).startswith("S"))
    return text.encode().translate(None, _ASCII_SIGNS)
