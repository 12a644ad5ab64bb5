"""What can be given as DATA."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from storyray.storage import RemotePath, StoragePath, public_name

Data = str | StoragePath | Iterable[Any]
"""The name of some stories, or the stories themselves."""


def is_named(data: Data) -> bool:
    return isinstance(data, str | os.PathLike | RemotePath)


def name_of(data: Data) -> str:
    """Returns what messages and records call `data`."""
    return public_name(str(data)) if is_named(data) else f"the {type(data).__name__} in memory"


def rereadable(data: Data) -> Data:
    """Returns `data` in a form that can be read more than once, as a generator cannot."""
    return list(data) if isinstance(data, Iterator) else data
