"""The versions of the rules by which files become sentences and stories are held out.

A run keeps the version that it began with, and so does every run that reuses its models. Under
another, its data would have another fingerprint, or its test stories would be trained on. So a
change to how an accepted file is read or split needs a new version here.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from storyray.data.sentences import SentenceSplitter, split_text
from storyray.data.splitting import TRAINING, split_by_context

CURRENT_RULES = 2


@dataclass(frozen=True)
class DataRules:
    version: int
    split_text: SentenceSplitter
    split_stories: Callable[[Iterable[Sequence[str]], int, str], NDArray[np.int64]]
    held_out_name: re.Pattern[str]
    """Matches the splits of a Hub data set that are not for training."""


def _split_by_whole_story(
    stories: Iterable[Sequence[str]], held_out: int, name: str
) -> NDArray[np.int64]:
    """Splits as version 1 did: copies of a story stay together, but a context's endings may not."""
    texts = ("\n".join(story).casefold().encode() for story in stories)
    hashes = np.fromiter((hashlib.blake2b(text, digest_size=8).digest() for text in texts), "V8")
    distinct, rank = np.unique(hashes.view("<u8"), return_inverse=True)
    return (rank // max(1, min(held_out, len(distinct) // 20))).clip(max=TRAINING)


RULES = {
    1: DataRules(
        1,
        partial(split_text, inch_marks=False),
        _split_by_whole_story,
        re.compile("^(val|dev|test)"),
    ),
    2: DataRules(
        2,
        split_text,
        split_by_context,
        # At the start of any word of the name, as in `eval`, `ood_test` and `storyDev`.
        re.compile("((?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:e?val|dev|test|h[eo]ld[_.-]?out)"),
    ),
}
