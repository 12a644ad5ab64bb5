"""Makes a run folder ready to train in: a new one, a resumed one, or one built on another."""

import json
import logging
import platform
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any

import storyray
from storyray.config.formats import FORMAT
from storyray.config.loading import flatten, to_yaml
from storyray.config.settings import Settings, is_operational
from storyray.data.preparation import SavedStories, Stories, load_stories
from storyray.data.sources import Data
from storyray.errors import StoryrayError
from storyray.rewards.models import describe_changed_weights, model_digests
from storyray.runs.files import copy_file, write_atomically, write_json
from storyray.runs.lock import InUse, is_vacant, locked
from storyray.runs.run import Run, S, TrainData, system_of
from storyray.runs.versions import Versions
from storyray.systems.replacing import FolderMismatch, clear_folder, is_replaceable

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "ray", "tokenizers", "datasets", "numpy", "safetensors")


@contextmanager
def open_for_training(
    run: Run[S, TrainData],
    settings: S,
    data: Data | SavedStories,
    source: Run[S, TrainData] | None,
    of_sweep: Versions | None = None,
) -> Iterator[TrainData]:
    """Checks all that can be checked, then locks the folder while the caller trains in it.

    It resumes the run in the folder, or replaces one that differs and has trained nothing.
    `source` is opened only for a new run. `of_sweep` are the versions of the run's sweep.
    """
    with ExitStack() as lock:
        with ExitStack() as scratch:
            existed, conflict = run.exists, _folder_conflict(run, settings, source)
            if existed and not conflict:
                stories = scratch.enter_context(load_stories(data, settings.data, run.data_rules))
                conflict = _data_conflict(run, stories)
            if conflict and not is_replaceable(run.path, source):
                raise StoryrayError(conflict)
            if conflict or not existed:
                if source is not None:
                    _require_reusable(source.open(source.path).require_not_export(), settings)
                versions = new_versions(source, of_sweep)
                rules = versions.data_rules
                stories = scratch.enter_context(load_stories(data, settings.data, rules))
                if source is not None and (problem := _data_conflict(source, stories)):
                    raise StoryrayError(problem)

            lock.enter_context(locked(run.path))
            if conflict:
                clear_folder(run.path, source)
            elif run.exists != existed:  # another process got here while the data was being read
                raise InUse(run.path)
            if not isinstance(data, SavedStories):  # a sweep has shown one already
                log.info(stories.example)
            train_data, settings = run.prepare(stories, settings, source)
            if run.exists:
                _update_settings(run, settings)
            else:
                _create(run, settings, source, _record(settings, stories, source, versions))
        yield train_data


def would_replace(
    run: Run[S, TrainData], settings: S, data: Data, source: Run[S, TrainData] | None
) -> bool:
    """Whether `open_for_training` would replace the existing `run`, and not resume or refuse it."""
    if not is_replaceable(run.path, source):
        return False
    if _folder_conflict(run, settings, source):
        return True
    with load_stories(data, settings.data, run.data_rules) as stories:
        return _data_conflict(run, stories) is not None


def _update_settings(run: Run[S, TrainData], settings: S) -> None:
    """Saves a resumed run's settings. A run that stays finished keeps those that trained it."""
    if run.unfinished_phases() or run.unfinished_phases(settings):
        write_atomically(run.path / "settings.yaml", to_yaml(settings))
    elif any(key.startswith("decoding.") for key in _changed_settings(run.settings, settings)):
        log.warning("A finished run keeps its decoding. Edit that in its settings.yaml.")


def _create(
    run: Run[S, TrainData], settings: S, source: Run[S, TrainData] | None, record: dict[str, Any]
) -> None:
    """Writes a new run's files. The record comes last, since it marks the run as existing."""
    write_atomically(run.path / "settings.yaml", to_yaml(settings))
    # What a start that died had copied from another run would pass for this run's work.
    for file in (run.results_file, run.metrics.file, *map(run.model_file, settings.PHASES)):
        if file.exists():
            file.unlink()
    if source is not None:
        _copy_pretraining(run, settings, source)
    write_atomically(run.path / ".rayignore", "*\n")  # so that no job uploads a run
    write_json(run.path / "run.json", record)


def new_versions(source: Run[S, TrainData] | None, of_sweep: Versions | None = None) -> Versions:
    """Returns a new run's or sweep's versions. It must hold out the same stories as `source`."""
    versions = of_sweep or (Versions() if source is None else Versions(source.data_rules))
    if source is not None and source.data_rules != versions.data_rules:
        raise FolderMismatch(
            f"{source.path} and this sweep were begun by versions of storyray that hold out "
            "different stories. Leave out --from, or choose another --out."
        )
    return versions


def _changed_settings(stored: Settings, wanted: Settings) -> dict[str, str]:
    before, now = flatten(stored), flatten(wanted)
    if now.get("data.max_ending_tokens") is None:  # it will be fitted to the same stories again
        before.pop("data.max_ending_tokens", None)
    return describe_changes(before, now)


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Returns a line for each key that differs. A key that one side lacks is null there."""
    return {
        key: f"  {key}={json.dumps(before.get(key))} there, {json.dumps(now.get(key))} here"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    }


def _folder_conflict(
    run: Run[S, TrainData], settings: S, source: Run[S, TrainData] | None
) -> str | None:
    """Says why the folder can be neither resumed nor used for a new run, if that is so."""
    if not run.exists:
        problem: str | None = f"{run.path} is not a run and is not empty. Choose another --out."
        return None if is_vacant(run.path) else problem
    if (system := system_of(run.path)) != settings.system:
        return f"{run.path} is a run of the {system} system. Choose another --out."
    origin = run.require_not_export().record.get("from_path")
    if source is not None and str(source.path) != origin and is_replaceable(run.path, source):
        return f"{run.path} was not begun from {source.path}."
    changed, (*_, last) = _changed_settings(run.settings, settings), settings.PHASES
    done = max(run.checkpoints.latest_step(last), run.results.get(last, {}).get("steps", 0))
    if getattr(settings, last).steps >= done:
        changed.pop(f"{last}.steps", None)
    free = {
        key for key in changed if is_operational(key) or key.startswith(("decoding.", "precision"))
    }
    if done:  # the validation scores that choose the best model must stay comparable
        free.discard("decoding.guidance")
    if not (lines := [line for key, line in changed.items() if key not in free]):
        problem = describe_changed_weights(run.reward_digests, model_digests(settings.own_rewards))
        return problem and f"{run.path} {problem}"
    cure = "Use its settings to resume it, or another --out (with --from to reuse its models)."
    return "\n".join([f"{run.path} holds a run with other settings:", *lines, cure])


def _data_conflict(run: Run[S, TrainData], stories: Stories) -> str | None:
    if (stored := run.record["data"])["sha256"] == stories.fingerprint:
        return None
    return (
        f"{run.path} was trained on other stories: {stored['stories']} from {stored['source']}, "
        f"against {len(stories)} in {stories.source}."
    )


def _require_reusable(source: Run[S, TrainData], settings: S) -> None:
    (first, prefixes), *_ = settings.PHASES.items()
    if first not in source.results:
        raise StoryrayError(f"{source.path} has not finished its {first} phase: nothing to reuse.")
    changed = _changed_settings(source.settings, settings)
    if lines := [line for key, line in changed.items() if key.startswith(prefixes)]:
        raise StoryrayError(
            "\n".join([f"{source.path} was pre-trained with other settings:", *lines])
            + f"\nMatch them, or give {source.path / 'settings.yaml'} as the recipe."
        )


def _copy_pretraining(run: Run[S, TrainData], settings: S, source: Run[S, TrainData]) -> None:
    """Copies the finished pre-training phases, up to the first whose settings have changed."""
    changed, (*pretraining, _) = _changed_settings(source.settings, settings), settings.PHASES
    unchanged = takewhile(
        lambda phase: not any(key.startswith(settings.PHASES[phase]) for key in changed),
        pretraining,
    )
    phases = [phase for phase in unchanged if phase in source.results]
    run.metrics.replace([row for row in source.metrics.rows() if row["phase"] in phases])
    for phase in phases:
        copy_file(source.model_file(phase), run.model_file(phase))
        run.finish(phase, source.results[phase])
    log.info(f"Reusing {' and '.join(phases)} pre-training from {source.path}.")


def _record(
    settings: S,
    stories: Stories,
    source: Run[S, TrainData] | None,
    versions: Versions,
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
            "source": stories.source,
            "stories": len(stories),
            "sha256": stories.fingerprint,
        },
        "reward_models": model_digests(settings.own_rewards),
        "from": None if source is None else source.path.name,
        "from_path": None if source is None else str(source.path),
        "created": datetime.now(UTC).isoformat(),
    }


def _commit() -> str | None:
    """Returns the commit of the git checkout that this code runs from, if there is one."""
    checkout = Path(storyray.__file__).parents[1]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
