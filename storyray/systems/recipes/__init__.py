"""The bundled recipes, and the loading of any recipe into the settings of its system."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from storyray.config import loading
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


def bundled_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_settings(recipe: str | StoragePath, overrides: Iterable[str] = ()) -> AnySettings:
    """Applies `recipe` (a bundled name or a YAML file) to the defaults, and then `overrides`."""
    given: list[Layer] = [("", dict([loading.parse_override(text)])) for text in overrides]
    settings = merge([*read_recipe(str(recipe)), *given])
    for key in (key for _, values in given for key in flatten_values(type(settings), values)):
        if reason := settings.unused.get(key):
            log.warning(f"{key} has no effect, since {reason}.")
    return settings


def merge(layers: Sequence[Layer]) -> AnySettings:
    """Merges layers, of which later ones win. The last to name a system decides the system."""
    named = [str(values["system"]) for _, values in layers if "system" in values]
    system = named[-1] if named else "endings"
    if system not in SYSTEMS:
        raise StoryrayError(f"There is no system '{system}'. Choose {' or '.join(SYSTEMS)}.")
    cls, flat = SYSTEMS[system], dict[str, Any]()
    for source, values in layers:
        flat = loading.overlay(flat, flatten_values(cls, values, source, systems=SYSTEMS))
    return loading.build(cls, flat)


def read_recipe(
    name: str, folder: StoragePath | None = None, parents: tuple[StoragePath, ...] = ()
) -> list[Layer]:
    """Returns the layers of a recipe, beginning with those that it extends."""
    path, document = loading.read_document(name, folder, RECIPES, "recipe")
    if path in parents:
        raise StoryrayError(f"{path} extends itself.")
    if len(parents) > _MAX_EXTENDS:
        raise StoryrayError(f"{parents[0]} extends more than {_MAX_EXTENDS} recipes in a row.")
    base = document.pop("extends", None)
    inherited = read_recipe(str(base), path.parent, (*parents, path)) if base else []
    return [*inherited, (f"{path}: ", document)]
