"""Exports: runs cut down to what generation needs, and with no private paths."""

from pathlib import Path, PurePath
from typing import Any, cast

from storyray.config.loading import to_yaml
from storyray.config.section import Section, without_folders
from storyray.config.settings import Settings
from storyray.runs.files import write_atomically, write_json
from storyray.runs.run import Run

_PATH_SETTINGS = ("pretrained", "encoder", "classifier", "model", "validation", "test")


def public_settings(run: Run[Any, Any]) -> Settings:
    return cast(Settings, _hide_folders(run.settings))


def _hide_folders(value: Any, name: str = "") -> Any:
    """Skips validation, which would turn a bare name back into any local folder of that name."""
    if isinstance(value, Section):
        return value.model_copy(update=_hide_folders(dict(value)))
    if isinstance(value, dict):
        return {key: _hide_folders(part, key) for key, part in value.items()}
    return without_folders(value) if value and name in _PATH_SETTINGS else value


def public_record(run: Run[Any, Any]) -> dict[str, Any]:
    record: dict[str, Any] = run.record | {"export": True}
    record.pop("from_path", None)
    record["data"]["source"] = PurePath(record["data"]["source"]).name
    return record


def write_description(run: Run[Any, Any], folder: Path) -> None:
    """Writes an export's settings, results and record."""
    write_atomically(folder / "settings.yaml", to_yaml(public_settings(run)))
    write_json(folder / "results.json", run.results)
    write_json(folder / "run.json", public_record(run))
