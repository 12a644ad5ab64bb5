"""Reads plain text: a story on each line, or stories with blank lines between them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from statistics import fmean
from typing import TextIO

from storyray.data.sentences import SentenceSplitter, is_terminated
from storyray.data.story import Story, bounded_lines, clean, require_short_story
from storyray.errors import StoryrayError

_SAMPLE_LINES = 200
_MAX_GROUP_LINES = 8


def read_plain(file: TextIO, name: str, split_text: SentenceSplitter) -> Iterator[Story]:
    first = _blocks(islice(_lines(file, name), _SAMPLE_LINES))
    sample = [[text for _, text in block] for block in first]
    file.seek(0)
    multi_sentence = [len(split_text(text)) > 1 for block in sample for text in block]
    wrapped = any(multi_sentence) and _breaks_inside_sentences(sample)
    if not wrapped and sum(multi_sentence) >= len(multi_sentence) / 2:
        if _falls_into_groups(sample):
            raise StoryrayError(
                f"{name}, line 1: its lines have several sentences, and blank lines group them, so "
                "a story could be a line or a group. Put each story on a single line."
            )
        yield from (Story(tuple(split_text(text)), at) for at, text in _lines(file, name) if text)
        return
    for origin, texts in map(_one_story, _blocks(_lines(file, name))):
        is_paragraph = wrapped or len(texts) == 1
        yield Story(tuple(split_text(" ".join(texts)) if is_paragraph else texts), origin)


def _breaks_inside_sentences(blocks: Sequence[Sequence[str]]) -> bool:
    """Whether the blocks are wrapped paragraphs, whose inner lines mostly have no full stop."""
    inner = [is_terminated(text) for block in blocks for text in block[:-1]]
    if not inner:
        return False
    if len(blocks) == 1:  # it may as well be a story a line, each with no last full stop
        first, *others = blocks[0]
        return first[0].isupper() and fmean(text[0].islower() for text in others) > 0.5
    return fmean(inner) < 0.5 <= fmean(is_terminated(block[-1]) for block in blocks)


def _falls_into_groups(blocks: Sequence[Sequence[str]]) -> bool:
    """Whether nearly all blocks are a few lines long. Stray blank lines would give all sizes."""
    return len(blocks) > 2 and fmean(1 < len(block) <= _MAX_GROUP_LINES for block in blocks) > 0.8


def _blocks(lines: Iterable[tuple[str, str]]) -> Iterator[Iterator[tuple[str, str]]]:
    """Yields each run of lines that are not blank."""
    return (group for filled, group in groupby(lines, key=lambda line: bool(line[1])) if filled)


def _one_story(block: Iterator[tuple[str, str]]) -> tuple[str, list[str]]:
    """Returns a block's origin and lines. An overlong block is refused before it is all read."""
    origin, first = next(block)
    texts, size = [first], len(first)
    for _, text in block:
        require_short_story(size := size + len(text), origin)
        texts.append(text)
    return origin, texts


def _lines(file: TextIO, name: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(bounded_lines(file), start=1):
        origin = f"{name}, line {number}"
        yield origin, clean(line, origin)
