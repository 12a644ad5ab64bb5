"""An export is a run cut down to what writing needs, so every command that writes can open one."""

from pathlib import Path, PurePath
from typing import Any

from storyray.config.loading import to_yaml
from storyray.config.section import Section, without_folders
from storyray.config.settings import Settings
from storyray.runs.files import write_atomically, write_json
from storyray.runs.run import Run
from storyray.storage import StoragePath

_MODELS = ("pretrained", "encoder", "classifier")


def public_settings(run: Run[Any, Any]) -> Settings:
    settings: Settings = _public(run.settings)
    return settings


def _public(value: Any, name: str = "") -> Any:
    """Not validated again, which would turn a name back into any folder that is called so."""
    if isinstance(value, Section):
        return value.model_copy(update=_public(dict(value)))
    if isinstance(value, dict):
        return {key: _public(part, key) for key, part in value.items()}
    return without_folders(value) if value and name in _MODELS else value


def public_record(run: Run[Any, Any]) -> dict[str, Any]:
    record: dict[str, Any] = run.record | {"export": True}
    record.pop("from_path", None)
    record["data"]["source"] = PurePath(record["data"]["source"]).name
    return record


def write_description(run: Run[Any, Any], folder: Path) -> None:
    write_atomically(folder / "settings.yaml", to_yaml(public_settings(run)))
    write_json(folder / "results.json", run.results)
    write_json(folder / "run.json", public_record(run))


def copy_file(source: StoragePath, target: StoragePath) -> None:
    write_atomically(target, source.read_bytes())
