"""Data sets on the Hugging Face Hub, of which only the splits that are read are fetched."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from storyray.data.incomplete import Incomplete
from storyray.data.records import numbered, read_records
from storyray.data.rules import DataRules
from storyray.data.story import Story
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)


def read_hub(name: str, rules: DataRules, stream: bool) -> Iterator[Story | Incomplete]:
    """Reads `owner/name:split`, or all the splits of `owner/name` that are for training.

    With `stream`, rows are fetched as they are read. Otherwise a split is downloaded and cached.
    """
    import datasets

    repository, _, wanted = name.partition(":")
    with _reported(f"{name}: there is no such file, and it did not load as a Hub data set"):
        builder = datasets.load_dataset_builder(repository)
    # When the Hub is out of reach, the builder is of a cached copy, and has no files to fetch.
    splits = list(map(str, builder.config.data_files or builder.info.splits))
    chosen = [wanted] if wanted else [s for s in splits if not rules.held_out_name.search(s)]
    if not chosen or chosen[0] not in splits:
        options = " or ".join(f"{repository}:{split}" for split in splits)
        raise StoryrayError(f"{name}: name one of its splits, as in {options}.")
    if not wanted and chosen != splits:
        log.info(f"{name}: passed over {', '.join(s for s in splits if s not in chosen)}.")
    for split in chosen:
        rows = _rows(repository, builder, split, stream)
        yield from read_records(numbered(rows, f"{repository}:{split}"), rules.split_text)


def _rows(repository: str, builder: Any, split: str, stream: bool) -> Iterator[Any]:
    import datasets

    with _reported(f"{repository}:{split} cannot be read"):
        if stream or not builder.config.data_files:
            yield from builder.as_streaming_dataset(split)
        else:  # given `split` alone, `datasets` would still download all the others
            files = {split: builder.config.data_files[split]}
            yield from datasets.load_dataset(
                repository, builder.config.name, data_files=files, split=split
            )


@contextmanager
def _reported(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the network and each file format have errors of their own
        raise StoryrayError(f"{problem}: {error.__cause__ or error}") from None
