"""The SCHEHERAZADE corpus's files: a line is `<id> <sentence>`, and `###` ends a group of them."""

import re
from collections.abc import Iterator
from typing import TextIO

from storyray.data.story import Story, bounded_lines, clean, require_short
from storyray.errors import StoryrayError

_RULE = re.compile(r"#{3,}")
_ID = re.compile(r"\d+[.):,;]?(?: |$)")


def read_story_file(file: TextIO, name: str) -> Iterator[Story]:
    for origin, sentences in _groups(file, name, labelled=False):
        yield Story(sentences, origin)


def read_gold_file(file: TextIO, name: str) -> Iterator[tuple[str, ...]]:
    """Clusters of sentences that mean the same event. `@ label` opens one."""
    if not any(line.lstrip().startswith("@") for line in file):
        raise StoryrayError(f"{name}: no line opens a cluster with @. Give the .gold files.")
    file.seek(0)
    return (sentences for _, sentences in _groups(file, name, labelled=True))


def _groups(file: TextIO, name: str, labelled: bool) -> Iterator[tuple[str, tuple[str, ...]]]:
    groups: list[list[tuple[str, str]]] = [[]]
    size = 0
    for number, line in enumerate(bounded_lines(file), start=1):
        text = clean(line, origin := f"{name}, line {number}")
        if _RULE.fullmatch(text) or (labelled and text.startswith("@")):
            groups.append([])
            size = 0
        elif text:
            groups[-1].append((origin, text))
            require_short(0 if labelled else (size := size + len(text)), groups[-1][0][0])
    # The ids say nothing, so a file may leave them out. Then a leading number is part of the text.
    numbered = [bool(_ID.match(text)) for group in groups for _, text in group]
    has_ids = 2 * sum(numbered) > len(numbered)
    for group in filter(None, groups):
        yield group[0][0], tuple(_without_id(*line) if has_ids else line[1] for line in group)


def _without_id(origin: str, text: str) -> str:
    if not (match := _ID.match(text)) or match.end() == len(text):
        raise StoryrayError(
            f"{origin}: {text[:60]!r} is not an id and a sentence, as the file's other lines are."
        )
    return text[match.end() :]
