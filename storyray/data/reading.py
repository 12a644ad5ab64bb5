"""Reads the stories in DATA: a file, a folder, a URI, a Hub data set, the sample or an object."""

import codecs
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from storyray.config.data import DataSettings, EndingSize, ReadingSettings
from storyray.config.loading import build, flatten_values, parse_override
from storyray.config.section import Section
from storyray.data.delimited import find_header, read_delimited, read_workbook
from storyray.data.files import COMPRESSIONS, File, as_text, opened
from storyray.data.first_version import read_plain
from storyray.data.hub import read_hub
from storyray.data.incomplete import Incomplete, leave_out
from storyray.data.json_files import json_document, json_records
from storyray.data.layouts import role_of
from storyray.data.plain import MARKDOWN, TextFile
from storyray.data.records import in_split, parquet_records, read_object, read_records
from storyray.data.rules import CURRENT_RULES, Reading, is_split_name, split_named
from storyray.data.sample import sample_stories
from storyray.data.scheherazade import read_story_file
from storyray.data.sentences import joined
from storyray.data.sources import Data, is_named, name_of
from storyray.data.story import Story, Undecodable, printable
from storyray.errors import StoryrayError

SAMPLE = "sample"
_FIRST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".story")
SUFFIXES = (*_FIRST_SUFFIXES, *MARKDOWN, ".xlsx")

_TEXTS = (".txt", *MARKDOWN)
_HELD_OUT = ("validation", "test")
_MAX_SHORT_SHARE = 0.99
_HUB_NAME = re.compile(r"([\w-]+)/[\w.-]+(:\w+)?")


def read_stories(
    data: Data, overrides: Iterable[str] | Mapping[str, Any] = (), *, rules: int = CURRENT_RULES
) -> Generator[Story, None, None]:
    """Yields the stories of a file, a folder, a URI, a Hub data set, `sample`, a list or a table.

    `overrides` are `data.*` settings. A few rows with an empty cell are left out and counted.
    """
    return _stories(data, Reading(data_settings(overrides), rules))


def read_whole_stories(
    data: Data,
    settings: ReadingSettings | None = None,
    rules: int = CURRENT_RULES,
    *,
    stream: bool = False,
    keep_columns: bool = False,
) -> Generator[Story, None, None]:
    """Yields stories whose last element is their ending, and cloze items.

    Those that are too short to have both a context and an ending are left out and counted.
    Files that are held out come first, so that a caller can stop within the training stories.
    """
    settings = settings or DataSettings()
    size = settings.ending if isinstance(settings, DataSettings) else "sentence"
    reading = Reading(settings, rules, size, stream, keep_columns)
    given = [(getattr(settings, split), split) for split in _HELD_OUT]
    for source, split in [*(each for each in given if each[0] is not None), (data, "")]:
        with closing(_stories(source, reading)) as stories:
            whole = (_with_ending(story, size, split) for story in stories)
            cure = f"A story needs a context as well as the ending that data.ending={size} takes."
            yield from leave_out(
                whole, f"stories that are too short for data.ending={size}", cure, _MAX_SHORT_SHARE
            )


def first_stories(
    stories: Generator[Story, None, None], most: int | None, counts: Counter[str] | None = None
) -> Iterator[Story]:
    """Yields up to `most` stories of each split, and adds to `counts` all that it has seen."""
    counts = Counter() if counts is None else counts
    with closing(stories):  # which lets the readers count what they left out
        for story in stories:
            counts[side := story.split or "training"] += 1
            if most is None or counts[side] <= most:
                yield story
            elif not story.split:  # after one that is marked for training, others may be held out
                return


def data_settings(overrides: Iterable[str] | Mapping[str, Any]) -> DataSettings:
    """Returns the settings that `data.*` overrides give."""
    values = overrides if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    return build(_OnlyData, flatten_values(_OnlyData, values)).data


class _OnlyData(Section):
    data: DataSettings = DataSettings()


def _with_ending(story: Story, size: EndingSize, split: str) -> Story | Incomplete:
    sentences, count = story.sentences, 1
    if size != "sentence" and not (story.has_ending or story.candidates):
        count = size if isinstance(size, int) else story.last_paragraph or len(sentences)
    if len(sentences) <= count and not story.candidates:
        lengths = {0: "no sentence", 1: "only one sentence"}
        length = "only one paragraph" if size == "paragraph" else f"only {len(sentences)} sentences"
        length = lengths.get(len(sentences), length)
        return Incomplete(f"{story.origin}: {length}, {' '.join(sentences)[:60]!r}")
    if count > 1:
        whole = (*sentences[:-count], joined(sentences[-count:]))
        story = replace(story, sentences=whole, has_ending=True)
        if excess := story.excess:
            return Incomplete(f"{story.origin}: {excess}")
    return replace(story, split=split) if split else story


def _stories(data: Data, reading: Reading) -> Generator[Story, None, None]:
    checked = map(partial(_within_limits, reading=reading), _read(data, reading))
    description = "rows that lack a part of their story or are too long"
    with closing(leave_out(checked, description)) as stories:
        if (first := next(stories, None)) is None:
            raise StoryrayError(f"{name_of(data)}: it holds no stories.")
        yield first
        yield from stories


def _within_limits(story: Story | Incomplete, reading: Reading) -> Story | Incomplete:
    if isinstance(story, Incomplete):
        return story
    if not (story.sentences or reading.ending):
        return Incomplete(f"{story.origin}: the story is empty")
    if (excess := story.excess) and story.candidates:  # its place among the items may matter
        raise StoryrayError(f"{story.origin}: {excess}.")
    return Incomplete(f"{story.origin}: {excess}") if excess else story


def _read(data: Data, reading: Reading) -> Iterator[Story | Incomplete]:
    if not is_named(data):
        return read_object(data, name_of(data), reading)
    if (name := str(data)) == SAMPLE and not Path(name).exists():
        return sample_stories()
    return read_hub(name, reading) if _is_hub_name(name) else _read_files(name, reading)


def _is_hub_name(data: str) -> bool:
    """Whether `data` names a Hub data set. A mistyped local path must not be sent to the Hub."""
    match, suffixes = _HUB_NAME.fullmatch(data), (*SUFFIXES, *COMPRESSIONS, ".zip")
    return bool(match and not Path(match[1]).exists() and not data.lower().endswith(suffixes))


def _read_files(data: str, reading: Reading) -> Iterator[Story | Incomplete]:
    first = reading.first_version
    with opened(data, _FIRST_SUFFIXES if first else SUFFIXES, deep=not first) as files:
        splits = [""] * len(files) if first else _splits_of(files, reading)
        texts = Counter(s for file, s in zip(files, splits, strict=True) if file.suffix in _TEXTS)
        for file, split in sorted(zip(files, splits, strict=True), key=lambda each: not each[1]):
            topic = _topic(file, data, reading)
            for story in in_split(_decoded(file, reading, topic, texts[split] > 1), split):
                yield story if isinstance(story, Incomplete) else story.on_topic(topic)


def _topic(file: File, data: str, reading: Reading) -> str:
    """Returns the name of the file or, if that is only one story, the name of its folder."""
    if reading.settings.story_per != "file" or file.suffix not in _TEXTS:
        return file.stem
    folders = [name for name in file.folders if not is_split_name(name)]
    return printable(folders[-1]) if folders else Path(name_of(data)).stem


def _splits_of(files: list[File], reading: Reading) -> list[str]:
    """Returns the held-out split that each file's folders or name give it, or else ''."""
    has_training = any(split_named(file.stem) == "training" for file in files)

    def split_of(file: File) -> str:
        named = next(filter(None, map(split_named, file.folders)), "")
        # The name of a text file may be its story's title, such as `the-test.txt`.
        may_be_title = file.suffix in (*_TEXTS, ".story") and (
            reading.settings.story_per == "file" or not (has_training or is_split_name(file.stem))
        )
        return named if named or may_be_title else split_named(file.stem)

    splits = [split if (split := split_of(file)) in _HELD_OUT else "" for file in files]
    return splits if len(set(splits)) > 1 else [""] * len(files)


def _decoded(
    file: File, reading: Reading, topic: str, among_others: bool
) -> Iterator[Story | Incomplete]:
    """Reads a file, and asks for its encoding if that is wrong."""
    try:
        with file.open() as stream:
            yield from _read_file(file, stream, reading, topic, among_others)
    except Undecodable as error:
        if file.suffix in (".parquet", ".xlsx"):
            raise
        encoding = reading.settings.encoding
        raise StoryrayError(
            f"{error.origin}: this is not {encoding.upper()} text. Set "
            f"data.encoding={error.likely_encoding} if that is its encoding, or name another."
        ) from None


def _read_file(
    file: File, stream: Any, reading: Reading, topic: str, among_others: bool
) -> Iterator[Story | Incomplete]:
    name, suffix = file.name, file.suffix
    if suffix == ".parquet":
        return read_records(parquet_records(stream, name, reading), reading)
    if suffix == ".xlsx":
        return read_workbook(stream, name, reading)
    if suffix not in (*SUFFIXES, ""):
        raise StoryrayError(f"{name}: cannot read {suffix} files. Use {', '.join(SUFFIXES)}.")
    encoding = codecs.lookup(reading.settings.encoding).name
    text = as_text(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
    if suffix == ".story":
        return read_story_file(text, name)
    if suffix in (".jsonl", ".ndjson", ".json"):
        if suffix == ".json" and not reading.first_version and (one := json_document(text, name)):
            return read_object(one, name, reading)
        return read_records(json_records(text, name, whole=suffix == ".json"), reading)
    if suffix in (".csv", ".tsv"):
        return read_delimited(text, name, reading)
    if not (
        suffix in MARKDOWN or reading.settings.story_per
    ):  # spreadsheets save tables as .txt too
        header = find_header(text, name, partial(role_of, reading=reading))
        if header and (header.is_clearly_a_table or any(dict(reading.settings.columns).values())):
            return read_delimited(text, name, reading)
    if reading.first_version:
        return read_plain(text, name, reading)
    return TextFile(text, file, reading, topic, among_others).stories()
