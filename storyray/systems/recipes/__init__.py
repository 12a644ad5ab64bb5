"""The bundled recipes, and the loading of any recipe into the settings of its system."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from storyray.config import loading
from storyray.config.formats import FORMAT, bundled_folder, format_of
from storyray.config.loading import Layer, flatten_values
from storyray.endings.settings import EndingSettings
from storyray.errors import StoryrayError
from storyray.narrative.settings import NarrativeSettings
from storyray.storage import StoragePath

log = logging.getLogger(__name__)

AnySettings = EndingSettings | NarrativeSettings

SYSTEMS: dict[str, type[AnySettings]] = {"endings": EndingSettings, "narrative": NarrativeSettings}
RECIPES = Path(__file__).parent
_MAX_EXTENDS = 20
_RECORDS = {"settings.yaml": "run.json", "best.yaml": "sweep.json"}
"""The recipes that storyray writes, each with the file beside it that gives its format."""


def bundled_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_settings(
    recipe: str | StoragePath, overrides: Iterable[str] = (), run_format: int = FORMAT
) -> AnySettings:
    """Applies `recipe` (a bundled name or a YAML file) to the defaults, and then `overrides`.

    The defaults and the bundled recipes are those of `run_format`.
    """
    given: list[Layer] = [("", dict([loading.parse_override(text)])) for text in overrides]
    settings = merge([*read_recipe(str(recipe), run_format), *given], run_format)
    for key in (key for _, values in given for key in flatten_values(type(settings), values)):
        if reason := settings.unused.get(key):
            log.warning(f"{key} has no effect, since {reason}.")
    return settings


def merge(layers: Sequence[Layer], run_format: int) -> AnySettings:
    """Merges layers, of which later ones win."""
    return loading.build(*_flatten(layers), run_format)


def _flatten(layers: Sequence[Layer]) -> tuple[type[AnySettings], dict[str, Any]]:
    """Returns the class of the last system that a layer names, and the layers' dotted settings."""
    named = [str(values["system"]) for _, values in layers if "system" in values]
    system = named[-1] if named else "endings"
    if system not in SYSTEMS:
        raise StoryrayError(f"There is no system '{system}'. Choose {' or '.join(SYSTEMS)}.")
    cls, flat = SYSTEMS[system], dict[str, Any]()
    for source, values in layers:
        flat = loading.overlay(flat, flatten_values(cls, values, source, systems=SYSTEMS))
    return cls, flat


def read_recipe(
    name: str,
    run_format: int,
    folder: StoragePath | None = None,
    parents: tuple[StoragePath, ...] = (),
) -> list[Layer]:
    """Returns the layers of a recipe, beginning with those that it extends."""
    bundled = bundled_folder(RECIPES, run_format)
    path, document = loading.read_document(name, folder, bundled, "recipe")
    if path in parents:
        raise StoryrayError(f"{path} extends itself.")
    if len(parents) > _MAX_EXTENDS:
        raise StoryrayError(f"{parents[0]} extends more than {_MAX_EXTENDS} recipes in a row.")
    base = document.pop("extends", None)
    inherited = read_recipe(str(base), run_format, path.parent, (*parents, path)) if base else []
    layers = [*inherited, (f"{path}: ", document)]
    if path.name in _RECORDS and (stored := format_of(path.parent / _RECORDS[path.name])) < FORMAT:
        return [(f"{path}: ", loading.fill_in(*_flatten(layers), stored))]
    return layers
