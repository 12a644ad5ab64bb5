"""From what a user gives as DATA to stories."""

import io
import logging
import re
import unicodedata
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TextIO, TypeVar

import fsspec

from storyray.data.delimited import find_header, read_delimited
from storyray.data.plain import read_plain
from storyray.data.records import read_hub, read_json, read_parquet
from storyray.data.rules import CURRENT_RULES, RULES, DataRules
from storyray.data.sample import sample_stories
from storyray.data.scheherazade import read_story_file
from storyray.data.sentences import SentenceSplitter
from storyray.data.story import Story, printable
from storyray.errors import StoryrayError
from storyray.storage import Place, open_filesystem, public_name

SAMPLE = "sample"
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".story")

Item = TypeVar("Item")

log = logging.getLogger(__name__)

_SHORT_SHARE = 0.005
_HIDDEN = (".", "~$")
_PAPERWORK = re.compile(r"(readme|licen[cs]e)([._-].*)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"([\w-]+)/[\w.-]+(:\w+)?")


def read_stories(data: str | Place, *, rules: int = CURRENT_RULES) -> Generator[Story, None, None]:
    """Streams the stories of a file, a folder, a URI, a Hub data set or the bundled `sample`."""
    empty = True
    for story in _read(str(data), RULES[rules]):
        empty = False
        yield story
    if empty:
        raise StoryrayError(f"{public_name(data)}: it holds no stories.")


def read_whole_stories(
    data: str | Place, limit: int | None = None, rules: int = CURRENT_RULES
) -> Iterator[Story]:
    """As `read_stories`, where each must have an ending, of its own or to choose.

    Large corpora hold a few stories with no full stops, which read as one sentence. Those are left
    out and counted. More than a few mean that the file is being misread.
    """
    first, short, kept = "", 0, 0
    with closing(read_stories(data, rules=rules)) as stories:
        for story in stories:
            if len(story.sentences) > 1 or story.candidates:
                kept += 1
                yield story
            else:
                short += 1
                first = first or f"{story.origin}: only one sentence, {story.sentences[0][:60]!r}"
            if kept == limit or short > _SHORT_SHARE * max(kept + short, 10_000):
                break
    if short > _SHORT_SHARE * (total := kept + short) and kept != limit:
        raise StoryrayError(f"{first}. A story needs at least two: a context and an ending.")
    if short:
        log.warning(
            f"Left out {short} of {total} stories that have no ending. The first is {first}."
        )


def _read(data: str, rules: DataRules) -> Iterator[Story]:
    if data == SAMPLE and not Path(data).exists():
        yield from sample_stories()
    elif _is_hub_name(data):
        yield from read_hub(data, rules)
    else:
        read = partial(_read_file, split_text=rules.split_text)
        for topic, story in read_files(data, SUFFIXES, read):
            yield story if story.topic else replace(story, topic=topic)


def read_files(
    data: str, suffixes: tuple[str, ...], read: Callable[[Any, str], Iterator[Item]]
) -> Iterator[tuple[str, Item]]:
    """What `read` finds in a file, or in a folder's files, each after its file's bare name."""
    shown = public_name(data)
    try:
        filesystem, path = _open_filesystem(data)
        for file, name in _files(filesystem, path, shown, suffixes):
            stem = printable(unicodedata.normalize("NFC", PurePosixPath(file).stem))
            with filesystem.open(file, "rb") as stream:
                yield from ((stem, item) for item in read(stream, name))
    except FileNotFoundError:
        raise StoryrayError(f"{shown}: there is no such file or folder.") from None
    except Exception as error:  # each scheme's driver has its own, which may quote the URI
        if isinstance(error, StoryrayError) or not (isinstance(error, OSError) or "://" in data):
            raise
        raise StoryrayError(f"{shown}: cannot be read ({_reason(error, data)}).") from None


def _reason(error: Exception, data: str) -> str:
    """A driver's own words may quote the URI, so they are shown only when it holds no secret."""
    words = str(error) if public_name(data) == data else type(error).__name__
    return getattr(error, "strerror", None) or words


def as_text(stream: Any) -> TextIO:
    # Buffered, or each line of a file in a bucket could be a request.
    return io.TextIOWrapper(
        io.BufferedReader(stream, 2**22), encoding="utf-8-sig", errors="surrogateescape"
    )


def _is_hub_name(data: str) -> bool:
    """A mistyped path must not be sent to the Hub, so anything that looks local is local."""
    match = _HUB_NAME.fullmatch(data)
    return bool(match and not Path(match[1]).exists() and not data.lower().endswith(SUFFIXES))


def _open_filesystem(data: str) -> tuple[Any, str]:
    if "://" not in data:
        return fsspec.filesystem("file"), data
    try:
        return open_filesystem(data)
    except (ImportError, ValueError) as error:
        raise StoryrayError(f"{public_name(data)}: {_reason(error, data)}") from None


def _files(
    filesystem: Any, path: str, data: str, suffixes: tuple[str, ...]
) -> list[tuple[str, str]]:
    """Each file's path, and its name as the user would write it."""
    if not filesystem.isdir(path):
        return [(path, data)]
    names = {
        file: name
        for file in sorted(filesystem.ls(path, detail=False))
        if not (name := PurePosixPath(file).name).startswith(_HIDDEN)
    }
    files = [
        (file, f"{data.rstrip('/')}/{name}")
        for file, name in names.items()
        if name.lower().endswith(suffixes) and not _PAPERWORK.fullmatch(name)
    ]
    if not files:
        raise StoryrayError(f"{data}: the folder has no {', '.join(suffixes)} file.")
    if paperwork := list(filter(_PAPERWORK.fullmatch, names.values())):
        log.info(f"{data}: passed over {', '.join(paperwork)}.")
    known = (*SUFFIXES, ".gold")
    if others := [n for n in names.values() if not (n.lower().endswith(known) or n in paperwork)]:
        log.warning(
            f"{data}: passed over {len(others)} folders or files of other kinds, such as "
            f"{others[0]!r}."
        )
    return files


def _read_file(stream: Any, name: str, split_text: SentenceSplitter) -> Iterator[Story]:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix == ".parquet":
        return read_parquet(stream, name, split_text)
    if suffix not in (*SUFFIXES, ""):
        raise StoryrayError(f"{name}: cannot read {suffix} files. Use {', '.join(SUFFIXES)}.")
    text = as_text(stream)
    if suffix == ".story":
        return read_story_file(text, name)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json(text, name, suffix == ".json", split_text)
    if suffix in (".csv", ".tsv"):
        return read_delimited(text, name, split_text)
    header = find_header(text, name)  # spreadsheets save tables as .txt too
    read = read_delimited if header and header.is_no_prose else read_plain
    return read(text, name, split_text)
