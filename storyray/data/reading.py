"""Reads the stories in DATA: a file, a folder, a URI, a Hub data set or the sample."""

import io
import logging
import re
import unicodedata
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, TextIO, TypeVar

import fsspec

from storyray.data.delimited import find_header, read_delimited
from storyray.data.hub import read_hub
from storyray.data.incomplete import Incomplete, leave_out
from storyray.data.json_files import json_records
from storyray.data.plain import read_plain
from storyray.data.records import parquet_records, read_records
from storyray.data.rules import CURRENT_RULES, RULES, DataRules
from storyray.data.sample import sample_stories
from storyray.data.scheherazade import read_story_file
from storyray.data.sentences import SentenceSplitter
from storyray.data.story import Story, printable
from storyray.errors import StoryrayError
from storyray.storage import StoragePath, open_filesystem, public_name

SAMPLE = "sample"
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".story")

Item = TypeVar("Item")

log = logging.getLogger(__name__)

_MAX_ONE_SENTENCE_SHARE = 0.005
_HIDDEN = (".", "~$")
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e)([._-].*)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"([\w-]+)/[\w.-]+(:\w+)?")


def read_stories(
    data: str | StoragePath, *, rules: int = CURRENT_RULES, stream: bool = False
) -> Generator[Story, None, None]:
    """Yields the stories of a file, a folder, a URI, a Hub data set or the bundled `sample`.

    A few rows with an empty cell are left out and counted. `rules` is a run's `data_rules`.
    `stream` fetches a Hub data set only as far as it is read.
    """
    with closing(leave_out(_read(str(data), RULES[rules], stream))) as stories:
        if (first := next(stories, None)) is None:
            raise StoryrayError(f"{public_name(data)}: it holds no stories.")
        yield first
        yield from stories


def read_whole_stories(
    data: str | StoragePath, limit: int | None = None, rules: int = CURRENT_RULES
) -> Iterator[Story]:
    """Yields up to `limit` stories that have an ending, or candidate endings.

    Large corpora hold a few stories with no full stops, which read as one sentence. Those are left
    out and counted.
    """
    checked = (
        story
        if len(story.sentences) > 1 or story.candidates
        else Incomplete(f"{story.origin}: only one sentence, {story.sentences[0][:60]!r}")
        for story in read_stories(data, rules=rules, stream=limit is not None)
    )
    cure = "A story needs at least two: a context and an ending."
    stories = leave_out(checked, "stories that have no ending", cure, _MAX_ONE_SENTENCE_SHARE)
    return islice(stories, limit)


def _read(data: str, rules: DataRules, stream: bool) -> Iterator[Story | Incomplete]:
    if data == SAMPLE and not Path(data).exists():
        yield from sample_stories()
    elif _is_hub_name(data):
        yield from read_hub(data, rules, stream)
    else:
        read = partial(_read_file, split_text=rules.split_text)
        for topic, row in read_files(data, SUFFIXES, read):
            yield row if isinstance(row, Incomplete) or row.topic else replace(row, topic=topic)


def read_files(
    data: str, suffixes: tuple[str, ...], read: Callable[[Any, str], Iterator[Item]]
) -> Iterator[tuple[str, Item]]:
    """Applies `read` to a file, or to a folder's files. Yields each item with its file's stem."""
    shown = public_name(data)
    try:
        filesystem, path = _open_filesystem(data)
        for file, name in _files(filesystem, path, shown, suffixes):
            stem = printable(unicodedata.normalize("NFC", PurePosixPath(file).stem))
            with filesystem.open(file, "rb") as stream:
                yield from ((stem, item) for item in read(stream, name))
    except FileNotFoundError:
        raise StoryrayError(f"{shown}: there is no such file or folder.") from None
    except Exception as error:  # each driver has errors of its own, which may quote the URI
        if isinstance(error, StoryrayError) or not (isinstance(error, OSError) or "://" in data):
            raise
        raise StoryrayError(f"{shown}: cannot be read ({_reason(error, data)}).") from None


def _reason(error: Exception, data: str) -> str:
    """Describes a driver's error. Its text may quote the URI, so is shown only if that is safe."""
    words = str(error) if public_name(data) == data else type(error).__name__
    return getattr(error, "strerror", None) or words


def as_text(stream: Any) -> TextIO:
    # Buffered, or each line of a file in a bucket could be a request.
    return io.TextIOWrapper(
        io.BufferedReader(stream, 2**22), encoding="utf-8-sig", errors="surrogateescape"
    )


def _is_hub_name(data: str) -> bool:
    """Whether `data` names a Hub data set. A mistyped local path must not be sent to the Hub."""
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
    """Returns each file's path, and its name as the user would write it."""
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
        if name.lower().endswith(suffixes) and not _README_OR_LICENCE.fullmatch(name)
    ]
    if not files:
        raise StoryrayError(f"{data}: the folder has no {', '.join(suffixes)} file.")
    if readmes := list(filter(_README_OR_LICENCE.fullmatch, names.values())):
        log.info(f"{data}: passed over {', '.join(readmes)}.")
    known = (*SUFFIXES, ".gold")
    if others := [n for n in names.values() if not (n.lower().endswith(known) or n in readmes)]:
        log.warning(
            f"{data}: passed over {len(others)} folders or files of other kinds, such as "
            f"{others[0]!r}."
        )
    return files


def _read_file(
    stream: Any, name: str, split_text: SentenceSplitter
) -> Iterator[Story | Incomplete]:
    suffix = PurePosixPath(name).suffix.lower()
    if suffix == ".parquet":
        return read_records(parquet_records(stream, name), split_text)
    if suffix not in (*SUFFIXES, ""):
        raise StoryrayError(f"{name}: cannot read {suffix} files. Use {', '.join(SUFFIXES)}.")
    text = as_text(stream)
    if suffix == ".story":
        return read_story_file(text, name)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_records(json_records(text, name, whole=suffix == ".json"), split_text)
    if suffix in (".csv", ".tsv"):
        return read_delimited(text, name, split_text)
    header = find_header(text, name)  # spreadsheets save tables as .txt too
    read = read_delimited if header and header.is_clearly_a_table else read_plain
    return read(text, name, split_text)
