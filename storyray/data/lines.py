"""Groups the lines of a text file into blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from statistics import fmean

from storyray.data.story import MAX_STORY_CHARACTERS, require_short_story

Line = tuple[str, str]  # its origin and its text
Blocks = Sequence[Sequence[str]]

SAMPLE_LINES = 200
"""How many lines at the start of a file show its layout."""


def runs(
    lines: Iterable[Line | None], keep_blank: bool = False, checked: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """Yields the origin and texts of each run of lines. An overlong one is refused as it grows."""
    first, texts, size = "", list[str](), 0
    for line in chain(lines, [None]):
        if line and (line[1] or (keep_blank and texts)):
            first, size = first or line[0], size + (len(line[1]) or 1)
            texts.append(line[1])
            if checked and size > MAX_STORY_CHARACTERS:
                require_short_story(size, first)
        elif texts:
            while not texts[-1]:
                texts.pop()
            yield first, texts
            first, texts, size = "", [], 0


def breaks_inside_sentences(blocks: Blocks, finished: Callable[[str], bool]) -> bool:
    """Whether the blocks are wrapped paragraphs, whose inner lines mostly have no full stop."""
    inner = [finished(text) for block in blocks for text in block[:-1]]
    if not inner:
        return False
    if len(blocks) == 1:  # it may as well be a story a line, each with no last full stop
        first, *others = blocks[0]
        return first[0].isupper() and fmean(text[0].islower() for text in others) > 0.5
    return fmean(inner) < 0.5 <= fmean(finished(block[-1]) for block in blocks)
