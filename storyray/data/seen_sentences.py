"""Which sentences a corpus has, kept as hashes, so that a run can tell a copy without the text."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class SeenSentences:
    """Case, spacing and punctuation make no difference."""

    hashes: NDArray[np.int64]

    @classmethod
    def of(cls, sentences: Iterable[str]) -> "SeenSentences":
        hashes = _hashed(sentences)
        hashes.sort()
        return cls(hashes)

    def has(self, sentences: Iterable[str]) -> NDArray[np.bool_]:
        wanted = _hashed(sentences)
        found: NDArray[np.bool_] = (
            self.hashes.take(self.hashes.searchsorted(wanted), mode="clip") == wanted
        )
        return found


def _hashed(sentences: Iterable[str]) -> NDArray[np.int64]:
    letters = (re.sub(r"\W+", "", sentence.lower()).encode() for sentence in sentences)
    return np.fromiter((hashlib.blake2b(x, digest_size=8).digest() for x in letters), "V8").view(
        "<i8"
    )
