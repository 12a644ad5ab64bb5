"""How format 1 read plain text and held stories out. Its stored runs go on doing so."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from storyray.data.lines import SAMPLE_LINES, Line, breaks_inside_sentences, runs
from storyray.data.rules import Reading
from storyray.data.sentences import is_terminated
from storyray.data.splitting import TRAINING
from storyray.data.story import Story, bounded_lines, clean


def read_plain(file: TextIO, name: str, reading: Reading) -> Iterator[Story]:
    """Reads a story for each line or paragraph, whatever its marks or titles."""

    def lines() -> Iterator[Line]:
        file.seek(0)
        for number, line in enumerate(bounded_lines(file), start=1):
            yield (origin := f"{name}, line {number}"), clean(line, origin)

    split = reading.split_text
    blocks = [texts for _, texts in runs(islice(lines(), SAMPLE_LINES), checked=False)]
    several = [len(split(text)) > 1 for block in blocks for text in block]
    wrapped = any(several) and breaks_inside_sentences(blocks, is_terminated)
    if not wrapped and sum(several) >= len(several) / 2:
        return (Story(tuple(split(text)), origin) for origin, text in lines() if text)
    return (
        Story(tuple(split(" ".join(texts)) if wrapped or len(texts) == 1 else texts), origin)
        for origin, texts in runs(lines())
    )


def split_by_whole_story(stories: Iterable[Sequence[str]], held_out: int) -> NDArray[np.int64]:
    """Keeps copies of a story together, but not the endings of one context."""
    texts = ("\n".join(story).casefold().encode() for story in stories)
    hashes = np.fromiter((hashlib.blake2b(text, digest_size=8).digest() for text in texts), "V8")
    distinct, rank = np.unique(hashes.view("<u8"), return_inverse=True)
    return (rank // max(1, min(held_out, len(distinct) // 20))).clip(max=TRAINING)
