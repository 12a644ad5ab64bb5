"""Making a run folder ready to train in: a new one, a resumed one, or one built on another."""

import json
import logging
import platform
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any

import storyray
from storyray.config.loading import flatten, to_yaml
from storyray.config.settings import Settings, is_operational
from storyray.data.preparation import Stories, load_stories
from storyray.errors import StoryrayError
from storyray.runs.files import write_atomically, write_json
from storyray.runs.lock import is_vacant, locked
from storyray.runs.run import Run, S, TrainData, system_of
from storyray.runs.versions import FORMAT, Versions
from storyray.storage import StoragePath, public_name
from storyray.systems.replacing import FolderMismatch, clear_folder, is_replaceable

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "ray", "tokenizers", "datasets", "numpy", "safetensors")


@contextmanager
def open_for_training(
    run: Run[S, TrainData],
    settings: S,
    data: str | StoragePath,
    source: Run[S, TrainData] | None,
    of_sweep: Versions | None = None,
) -> Iterator[TrainData]:
    """Checks all that can be checked, then holds the folder while the caller trains in it.

    It resumes the run in the folder, or replaces one that differs and has trained nothing.
    `source` is opened only for a new run. `of_sweep` are the versions of the run's sweep.
    """
    with ExitStack() as stack:
        start = partial(_start, stack, run, settings, data, source, of_sweep)
        try:
            train_data = start(replacing=False)
        except FolderMismatch:
            if not is_replaceable(run.path, source):
                raise
            train_data = start(replacing=True)
        yield train_data


def _start(
    stack: ExitStack,
    run: Run[S, TrainData],
    settings: S,
    data: str | StoragePath,
    source: Run[S, TrainData] | None,
    of_sweep: Versions | None,
    replacing: bool,
) -> TrainData:
    """Leaves the folder's lock on `stack`."""
    if resuming := run.exists and not replacing:
        _require_resumable(run, settings, source)
    elif not (replacing or is_vacant(run.path)):
        raise FolderMismatch(f"{run.path} is not a run and is not empty. Choose another --out.")
    elif source is not None:
        _require_reusable(source.open(source.path).require_not_export(), settings)
    earlier = run if resuming else source
    versions = Versions.of(run.record) if resuming else new_versions(source, of_sweep)

    with load_stories(data, settings.data, versions.data_rules) as stories:
        if earlier is not None and earlier.record["data"]["sha256"] != stories.fingerprint:
            was = earlier.record["data"]
            raise (FolderMismatch if resuming else StoryrayError)(
                f"{earlier.path} was trained on other stories: {was['stories']} from "
                f"{was['source']}, against {len(stories)} in {public_name(data)}."
            )
        stack.enter_context(locked(run.path))
        if replacing:
            clear_folder(run.path, source)
        train_data, settings = run.prepare(stories, settings, source)
        # A run that stays finished keeps the settings that trained it.
        if not run.exists or run.unfinished_phases() or run.unfinished_phases(settings):
            write_atomically(run.path / "settings.yaml", to_yaml(settings))
        elif any(key.startswith("decoding.") for key in differences(run.settings, settings)):
            log.warning("A finished run keeps its decoding. Edit that in its settings.yaml.")
        if not run.exists:
            _clear_takings(run)
            if source is not None:
                _take_over(run, settings, source)
            write_atomically(run.path / ".rayignore", "*\n")  # no job uploads a run
            write_json(run.path / "run.json", _record(data, stories, source, versions))
    return train_data


def new_versions(source: Run[S, TrainData] | None, of_sweep: Versions | None = None) -> Versions:
    """For a new run or sweep. It must hold out the stories that `source` was not trained on."""
    versions = of_sweep or (Versions() if source is None else Versions(source.data_rules))
    if source is not None and source.data_rules != versions.data_rules:
        raise FolderMismatch(
            f"{source.path} and this sweep were begun by versions of storyray that hold out "
            "different stories. Leave out --from, or choose another --out."
        )
    return versions


def _alike_phases(stored: Settings, wanted: Settings) -> list[str]:
    """The pre-training phases that come out alike under both, but for their seed."""
    changed, (*earlier, _) = differences(stored, wanted), wanted.PHASES
    return list(
        takewhile(
            lambda phase: not any(key.startswith(wanted.PHASES[phase]) for key in changed), earlier
        )
    )


def differences(stored: Settings, wanted: Settings) -> dict[str, str]:
    before, now = flatten(stored), flatten(wanted)
    if now.get("data.max_ending_tokens") is None:  # it will be fitted to the same stories again
        before.pop("data.max_ending_tokens", None)
    return describe_changes(before, now)


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A line for each key. A reward that only one side has is null on the other."""
    return {
        key: f"  {key}={json.dumps(before.get(key))} there, {json.dumps(now.get(key))} here"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    }


def _require_resumable(
    run: Run[S, TrainData], settings: S, source: Run[S, TrainData] | None
) -> None:
    if (system := system_of(run.path)) != settings.system:
        raise FolderMismatch(f"{run.path} is a run of the {system} system. Choose another --out.")
    origin = run.require_not_export().record.get("from_path")
    if source is not None and str(source.path) != origin and is_replaceable(run.path, source):
        raise FolderMismatch(f"{run.path} was not begun from {source.path}.")
    changed, (*_, last) = differences(run.settings, settings), settings.PHASES
    done = max(run.checkpoints.latest_step(last), run.results.get(last, {}).get("steps", 0))
    if getattr(settings, last).steps >= done:
        changed.pop(f"{last}.steps", None)
    free = {
        key for key in changed if is_operational(key) or key.startswith(("decoding.", "precision"))
    }
    if done:  # the checks that choose the model to keep must all be on one scale
        free.discard("decoding.guidance")
    if lines := [line for key, line in changed.items() if key not in free]:
        raise FolderMismatch(
            "\n".join([f"{run.path} holds a run with other settings:", *lines])
            + "\nUse its settings to resume it, or another --out (with --from to reuse its models)."
        )


def _require_reusable(source: Run[S, TrainData], settings: S) -> None:
    (first, shaping), *_ = settings.PHASES.items()
    if first not in source.results:
        raise StoryrayError(f"{source.path} has not finished its {first} phase: nothing to reuse.")
    changed = differences(source.settings, settings)
    if lines := [line for key, line in changed.items() if key.startswith(shaping)]:
        raise StoryrayError(
            "\n".join([f"{source.path} was pre-trained with other settings:", *lines])
            + f"\nMatch them, or give {source.path / 'settings.yaml'} as the recipe."
        )


def _clear_takings(run: Run[S, TrainData]) -> None:
    """What a start that died had copied from another run would pass for this one's work."""
    models = map(run.model_file, run.settings.PHASES)
    for file in (run.results_file, run.metrics.file, *models):
        if file.exists():
            file.unlink()


def _take_over(run: Run[S, TrainData], settings: S, source: Run[S, TrainData]) -> None:
    taken = [phase for phase in _alike_phases(source.settings, settings) if phase in source.results]
    run.metrics.replace([row for row in source.metrics.rows() if row["phase"] in taken])
    for phase in taken:
        write_atomically(run.model_file(phase), source.model_file(phase).read_bytes())
        run.finish(phase, source.results[phase])
    log.info(f"Reusing {' and '.join(taken)} pre-training from {source.path}.")


def _record(
    data: str | StoragePath, stories: Stories, source: Run[S, TrainData] | None, versions: Versions
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        **asdict(versions),
        "versions": {
            "storyray": storyray.__version__,
            "commit": _commit(),
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _LIBRARIES},
        },
        "data": {
            "source": public_name(data),
            "stories": len(stories),
            "sha256": stories.fingerprint,
        },
        "from": None if source is None else source.path.name,
        "from_path": None if source is None else str(source.path),
        "created": datetime.now(UTC).isoformat(),
    }


def _commit() -> str | None:
    """Of the checkout that this code runs from, if it does."""
    checkout = Path(storyray.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return (
            subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
            or None
        )
    except FileNotFoundError:
        return None
