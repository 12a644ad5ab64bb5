"""Reads data sets on the Hugging Face Hub, fetching only the splits that are needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from storyray.data.incomplete import Incomplete
from storyray.data.records import in_split, numbered, read_records
from storyray.data.rules import Reading, split_named
from storyray.data.story import Story
from storyray.errors import StoryrayError

log = logging.getLogger(__name__)


def read_hub(name: str, reading: Reading) -> Iterator[Story | Incomplete]:
    """Reads `owner/name:split`, or the splits of `owner/name`.

    Its held-out splits are read, and marked, only if whole stories are wanted. With `stream`, rows
    are fetched as they are read. Otherwise the splits are cached, and can then be read offline.
    """
    repository, _, wanted = name.partition(":")
    with_held_out = bool(reading.ending) and not reading.first_version
    selection = wanted or ("all" if with_held_out else f"training-{reading.rules}")
    with _reported(f"{name}: there is no such file, and it did not load as a Hub data set"):
        builder = _load_builder(repository, selection)
    files = builder.config.data_files  # offline, the builder is of a cached copy and has none
    splits = list(map(str, files or builder.info.splits))
    held_out = {} if wanted else {split: _held_out_as(split, reading) for split in splits}
    chosen = [wanted] if wanted else [split for split in splits if not held_out[split]]
    if not chosen or chosen[0] not in splits:
        options = " or ".join(f"{repository}:{split}" for split in splits)
        raise StoryrayError(f"{name}: name one of its splits, as in {options}.")
    if others := [split for split in held_out if held_out[split]]:
        if with_held_out:
            chosen = others + chosen
        else:
            log.info(f"{name}: passed over {', '.join(others)}.")
    if download := bool(files) and not reading.stream:
        for unread in [split for split in files if str(split) not in chosen]:
            del files[unread]
        with _reported(f"{name} cannot be read"):
            builder.download_and_prepare(verification_mode="no_checks")  # it lacks some splits
    open_split = builder.as_dataset if download else builder.as_streaming_dataset
    for split in chosen:
        with _reported(f"{repository}:{split} cannot be read"):
            rows = numbered(open_split(split), f"{repository}:{split}")
            yield from in_split(read_records(rows, reading), held_out.get(split, ""))


def _held_out_as(split: str, reading: Reading) -> str:
    """Returns `validation` or `test` for a split that is not for training, and otherwise ''."""
    if reading.first_version:
        return "test" if split.startswith(("val", "dev", "test")) else ""
    return split_named(split).replace("training", "")


def _load_builder(repository: str, selection: str) -> Any:
    """Gives each selection of splits its own cache, where no program takes it for the whole set."""
    import datasets

    cache = f"{datasets.config.HF_DATASETS_CACHE}/storyray/{selection}"
    try:
        return datasets.load_dataset_builder(repository, cache_dir=cache)
    except ConnectionError:  # offline, a whole copy may still be in the usual cache
        return datasets.load_dataset_builder(repository)


@contextmanager
def _reported(problem: str) -> Iterator[None]:
    try:
        yield
    except StoryrayError:
        raise
    except Exception as error:  # the network and each file format have errors of their own
        raise StoryrayError(f"{problem}: {error.__cause__ or error}") from None
