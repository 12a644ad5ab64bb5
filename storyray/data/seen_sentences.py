"""Hashes of a corpus's sentences, with which a run can spot a copy without keeping the text."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class SeenSentences:
    """A set of sentences, in which case, spacing and punctuation make no difference."""

    hashes: NDArray[np.int64]

    @classmethod
    def of(cls, sentences: Iterable[str]) -> "SeenSentences":
        hashes = _hashed(sentences)
        hashes.sort()  # in place, since a corpus can be large
        return cls(hashes)

    def has(self, sentences: Iterable[str]) -> NDArray[np.bool_]:
        wanted = _hashed(sentences)
        nearest = self.hashes.take(self.hashes.searchsorted(wanted), mode="clip")
        return np.asarray(nearest == wanted)


def _hashed(sentences: Iterable[str]) -> NDArray[np.int64]:
    letters = (re.sub(r"\W+", "", sentence.lower()).encode() for sentence in sentences)
    digests = (hashlib.blake2b(text, digest_size=8).digest() for text in letters)
    return np.fromiter(digests, "V8").view("<i8")
