"""Clears a run or a sweep in which nothing was trained, so that its --out can be used again.

Only files with the names that storyray gives are deleted. Logs and the user's own files stay.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from storyray.config.formats import FORMAT
from storyray.errors import StoryrayError
from storyray.runs.files import read_json
from storyray.runs.lock import LOCK, InUse, is_vacant
from storyray.runs.run import Run
from storyray.storage import StoragePath
from storyray.systems.runs import open_run

log = logging.getLogger(__name__)

# A record comes first, so that a process which dies while deleting leaves a vacant folder.
_RUN_FILES = (
    "run.json",
    "settings.yaml",
    "results.json",
    "metrics.jsonl",
    "evaluation.json",
    "report.html",
    ".rayignore",
)
_SWEEP_FILES = ("sweep.json", "report.html", "data/.rayignore")
_DATA_FILES = {
    "endings": (
        "tokenizer.json",
        "data/validation.jsonl",
        "data/test.jsonl",
        "data/contexts.safetensors",
        "data/seen.safetensors",
        "data/space.safetensors",
    ),
    "narrative": ("data/stories.jsonl",),
    "sweep": ("data/stories.parquet",),
}


class FolderMismatch(StoryrayError):
    """A folder holds something other than what the command would make there."""


def is_free(folder: StoragePath) -> bool:
    """Whether `folder` takes any `train` or `tune` command."""
    return is_vacant(folder) or is_replaceable(folder)


def is_replaceable(folder: StoragePath, source: Run[Any, Any] | None = None) -> bool:
    """Whether `folder` is a run or a sweep that can be deleted with no loss of trained weights.

    `source` is the run that the new command takes its pre-training from.
    """
    if source is not None and f"{source.path}/".startswith(f"{folder}/"):
        return False
    if _was_started_here(folder, "run.json"):
        run = open_run(folder)
        return _has_only_own_data(folder, run.SYSTEM) and not _holds_work(run, source)
    return (
        _was_started_here(folder, "sweep.json")
        and _has_only_own_data(folder, "sweep")
        and all(read_json(file)["status"] in ("unfinished", "failed") for file in _trials(folder))
        and all(is_vacant(run) or is_replaceable(run, source) for run in _runs(folder))
    )


def clear_folder(folder: StoragePath, source: Run[Any, Any] | None) -> None:
    """Deletes the replaceable run or sweep in `folder`. The caller must hold its lock."""
    if not is_replaceable(folder, source):  # another process trained here since the caller looked
        raise InUse(folder)
    log.info(f"Nothing was trained in {folder}, so this command replaces what is there.")
    if (folder / "run.json").exists():
        _delete(folder, _run_files(folder))
        return
    for run in _runs(folder):
        if (run / "run.json").exists():
            _delete(folder, _run_files(run))
        if [path.name for path in run.glob("*")] == [LOCK]:  # otherwise it marks the rest as vacant
            _delete(folder, [run / LOCK])
    _delete(folder, [*_trials(folder), *_paths(folder, *_SWEEP_FILES, *_DATA_FILES["sweep"])])


def _was_started_here(folder: StoragePath, record: str) -> bool:
    """Whether this version of storyray, or an earlier one, began to train in `folder`."""
    if not ((folder / LOCK).exists() and (folder / record).is_file()):
        return False
    values = read_json(folder / record)
    return values.get("format") in range(1, FORMAT + 1) and not values.get("export")


def _has_only_own_data(folder: StoragePath, kind: str) -> bool:
    """Whether the folder has no file that another kind of folder would overwrite.

    Such a file can only be the user's.
    """
    others = (name for other, names in _DATA_FILES.items() if other != kind for name in names)
    return not any(file.exists() for file in _paths(folder, *others))


def _holds_work(run: Run[Any, Any], source: Run[Any, Any] | None) -> bool:
    """Whether the run has a checkpoint, has finished, or holds the only known copy of a model."""
    checkpoints = (file for file in run.checkpoints.folder.glob("*") if file.name[0] != ".")
    if any(checkpoints) or list(run.SETTINGS.PHASES)[-1] in run.results:
        return True
    origin = run.record.get("from_path")
    others = [other for other in (source, origin and run.at(origin)) if other and other != run]
    return any(
        not any(_are_copies(model, other.model_file(phase)) for other in others)
        for phase in run.SETTINGS.PHASES
        if (model := run.model_file(phase)).exists() or phase in run.results
    )


def _are_copies(first: StoragePath, second: StoragePath) -> bool:
    return first.exists() and second.exists() and first.read_bytes() == second.read_bytes()


def _run_files(folder: StoragePath) -> list[StoragePath]:
    run = open_run(folder)
    return [
        *_paths(folder, *_RUN_FILES, *_DATA_FILES[run.SYSTEM]),
        *map(run.model_file, run.SETTINGS.PHASES),
        *(folder / "tensorboard").glob("events.out.*"),
        *run.checkpoints.folder.glob(".*.partial"),
    ]


def _trials(sweep: StoragePath) -> list[StoragePath]:
    return list((sweep / "trials").glob("[0-9]*.json"))


def _runs(sweep: StoragePath) -> list[StoragePath]:
    inside = (*(sweep / "trials").glob("*"), *(sweep / "shared").glob("*"))
    return [path for path in inside if path.is_dir()]


def _paths(folder: StoragePath, *names: str) -> list[StoragePath]:
    return [folder / name for name in names]


def _delete(root: StoragePath, files: Iterable[StoragePath]) -> None:
    """Deletes `files`, and the folders under `root` that this leaves empty."""
    for file in files:
        if file.exists():
            file.unlink()
        folder = file.parent
        with suppress(OSError):  # the folder has something else in it, or is gone
            while isinstance(folder, Path) and folder != root:
                folder.rmdir()
                folder = folder.parent
