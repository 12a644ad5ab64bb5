"""Sources whose rows come with their own names and types: JSON, Parquet and Hub data sets."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, BinaryIO, TextIO

from storyray.data.layouts import Layout
from storyray.data.rules import DataRules
from storyray.data.sentences import SentenceSplitter
from storyray.data.story import Story, require_decoded
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)


def read_json(
    file: TextIO, name: str, whole: bool, split_text: SentenceSplitter
) -> Iterator[Story]:
    """JSON Lines, or one array of the same records. `whole` says that its name promises one."""
    start = file.read(4096).lstrip()
    file.seek(0)
    if re.match(r"\{[ \t]*\n", start):
        raise StoryrayError(
            f"{name}, line 1: a record runs over several lines. Save one array of records, or "
            "JSON Lines with one on each line."
        )
    # A line of JSON Lines can be an array too, of sentences. A whole file is one of records.
    if re.match(r"\[\s*[\[{\]]|\[[ \t]*\n", start) or (
        whole and start.startswith("[") and not _has_several_arrays(file)
    ):
        return _stories(_numbered(_parse(file.read(), name, 1), name), split_text)
    lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, start=1))
    return _stories(
        ((f"{name}, line {n}", _parse(line, name, n)) for n, line in lines if line.strip()),
        split_text,
    )


def read_parquet(file: BinaryIO, name: str, split_text: SentenceSplitter) -> Iterator[Story]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file)
        # A date is never part of a story, and Python cannot hold every one that Arrow can.
        wanted = [each.name for each in table.schema_arrow if not pa.types.is_temporal(each.type)]
        batches = table.iter_batches(batch_size=4096, columns=wanted)
        yield from _stories(
            _numbered((r for batch in batches for r in batch.to_pylist()), name), split_text
        )
    except pa.ArrowException as error:
        raise StoryrayError(f"{name}: not a readable Parquet file ({error}).") from None


def read_hub(name: str, rules: DataRules) -> Iterator[Story]:
    """`owner/name`, or `owner/name:split`. Without a split: all but validation and test."""
    import datasets

    repository, _, wanted = name.partition(":")
    try:
        splits = datasets.load_dataset(repository)
    except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise StoryrayError(
            f"{name}: there is no such file, and it did not load as a Hub data set: {error}"
        ) from None
    training = [split for split in splits if not rules.held_out_name.search(split)]
    chosen = [wanted] if wanted else training
    if not chosen or chosen[0] not in splits:
        options = " or ".join(f"{repository}:{split}" for split in splits)
        raise StoryrayError(f"{name}: name one of its splits, as in {options}.")
    for split in chosen:
        yield from _stories(_numbered(splits[split], f"{repository}:{split}"), rules.split_text)


def _has_several_arrays(file: TextIO) -> bool:
    found = list(islice((line for line in file if line.lstrip().startswith("[")), 2))
    file.seek(0)
    return len(found) > 1


def _parse(text: str, name: str, line: int) -> Any:
    require_decoded(text, f"{name}, line {line}")
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        origin = f"{name}, line {line + error.lineno - 1}"
        raise StoryrayError(f"{origin}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise StoryrayError(
            f"{name}, line {line}: nested too deeply, or a number too long."
        ) from None


def _numbered(records: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, start=1))


def _stories(records: Iterable[tuple[str, Any]], split_text: SentenceSplitter) -> Iterator[Story]:
    first, empty = "", 0
    try:
        for origin, record in records:
            fields = record if isinstance(record, dict) else {"story": record}
            if all(value in (None, "", []) for value in fields.values()):
                first, empty = first or origin, empty + 1
                continue
            try:
                layout = _layout(tuple(fields))
            except StoryrayError as error:
                raise StoryrayError(f"{origin}{error}") from None
            yield layout.story(list(fields.values()), origin, split_text)
    finally:  # also when the caller has had enough stories
        if empty:
            log.warning(f"Left out {empty} records that hold nothing. The first is {first}.")


@lru_cache(maxsize=16)
def _layout(columns: tuple[str, ...]) -> Layout:
    return Layout.of(columns, origin="")
