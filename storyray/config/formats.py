"""What a command meant in each earlier format, so that the same command resumes what it began.

The folder `format-N` beside this file has that format's defaults, bundled recipes and sweeps.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from storyray.errors import StoryrayError
from storyray.storage import StoragePath

FORMAT = 2

T = TypeVar("T")


def format_of(record: StoragePath) -> int:
    """Returns the earlier format that a `run.json` or a `sweep.json` has, or else today's."""
    with suppress(OSError, ValueError):  # a damaged record is reported when its folder is opened
        match record.is_file() and json.loads(record.read_bytes()):
            case {"format": int(number)} if 1 <= number < FORMAT:
                return int(number)
    return FORMAT


def bundled_folder(today: Path, run_format: int) -> Path:
    """Returns the folder that has `run_format`'s version of the recipes or sweeps in `today`."""
    return today if run_format == FORMAT else _folder(run_format) / today.name


@cache
def earlier_values(kind: str, run_format: int) -> Mapping[str, Any]:
    """Returns an earlier format's value for each setting of a system, or of a `sweep`."""
    import yaml  # not above, since `bench/rollouts.py` opens runs on hosts that lack it

    files = (_folder(run_format) / name for name in ("defaults.yaml", "added.yaml"))
    defaults, added = (yaml.safe_load(file.read_bytes())[kind] or {} for file in files)
    return {**defaults, **added}


def resolve_command(
    load: Callable[[int], T], record: StoragePath, would_replace: Callable[[T], bool]
) -> T:
    """Loads a command in the format of `record`'s folder, unless it would replace that folder."""
    if (run_format := format_of(record)) == FORMAT:
        return load(FORMAT)
    try:
        earlier = load(run_format)
    except StoryrayError:  # so it did not begin the folder, and is judged as any other command is
        return load(FORMAT)
    return load(FORMAT) if would_replace(earlier) else earlier


def _folder(run_format: int) -> Path:
    return Path(__file__).parent / f"format-{run_format}"
