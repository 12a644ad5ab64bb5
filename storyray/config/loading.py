"""Recipes and `key=value` overrides in, checked settings out."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from storyray.config.rewards import DISCRIMINATOR
from storyray.config.section import Section
from storyray.config.settings import Settings
from storyray.errors import StoryrayError
from storyray.storage import StoragePath, locate, size_of

S = TypeVar("S", bound=Section)
Layer = tuple[str, Mapping[str, Any]]  # where some settings come from, and their values

log = logging.getLogger(__name__)

MAX_RECIPE_BYTES = 64 * 1024
_A_REWARD = "rewards.NAME"


def stored_values(file: StoragePath) -> dict[str, Any]:
    """Reads a run's own settings. It follows no `extends`, which could fetch any other file."""
    return read_document(str(file), None, None, "recipe")[1]


def stored_settings(kind: type[S], file: StoragePath) -> S:
    return build(kind, flatten_values(kind, stored_values(file), f"{file}: "))


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise StoryrayError(f"'{override}' is not a setting. Write settings as key=value.")
    return key.strip(), _parse(text, f"'{override}'")


def replace(settings: S, changes: Mapping[str, Any]) -> S:
    """A copy with the dotted keys of `changes` set."""
    return build(
        type(settings), overlay(flatten(settings), flatten_values(type(settings), changes))
    )


def overlay(flat: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A reward that is set to null is taken away."""
    removed = [key for key in changes if as_declared(key) == _A_REWARD]
    for name in removed:
        if not any(key.startswith(f"{name}.") for key in flat):
            raise StoryrayError(f"{name} is null, and there is no such reward to take away.")
    kept = {key: value for key, value in flat.items() if key.rpartition(".")[0] not in removed}
    return kept | {key: value for key, value in changes.items() if key not in removed}


def flatten(settings: Section) -> dict[str, Any]:
    return flatten_values(type(settings), settings.model_dump())


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(), sort_keys=False, allow_unicode=True)


def declared_fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting's dotted key and declaration. NAME stands for a name that a recipe chooses."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from declared_fields(type(field.default), f"{prefix}{name}.")
        elif get_origin(field.annotation) is dict:
            yield from declared_fields(get_args(field.annotation)[1], f"{prefix}{name}.NAME.")
        else:
            yield prefix + name, field


def as_declared(key: str) -> str:
    return re.sub(r"^rewards\.[^.]+", _A_REWARD, key)


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML would silently keep the last, and aliases that
    would expand to more than a file of the largest size could hold."""

    def construct_document(self, node: yaml.Node) -> Any:
        waiting = [node]
        for _ in range(MAX_RECIPE_BYTES):
            if not waiting:
                return super().construct_document(node)
            match last := waiting.pop():
                case yaml.MappingNode():
                    waiting += [part for pair in last.value for part in pair]
                case yaml.SequenceNode():
                    waiting += last.value
            if len(waiting) > MAX_RECIPE_BYTES:
                break
        raise yaml.MarkedYAMLError(None, None, "its aliases expand too far", node.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StoryrayError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise StoryrayError(f"{source}: not text that YAML can hold. Save it as UTF-8.") from None
    except RecursionError:
        raise StoryrayError(f"{source}: it is nested too deeply.") from None
    except (AttributeError, KeyError, ValueError) as error:  # as from a date that does not exist
        raise StoryrayError(
            f"{source}: a value cannot be read ({error}). Put it in quotes."
        ) from None


def read_document(
    name: str, folder: StoragePath | None, bundled: Path | None, kind: str
) -> tuple[StoragePath, dict[str, Any]]:
    """A `bundled` file by its bare name, or a YAML file that is relative to `folder`."""
    names = sorted(path.stem for path in bundled.glob("*.yaml")) if bundled else []
    if bundled and name in names:
        path: StoragePath = bundled / f"{name}.yaml"
    else:
        path = locate(name if folder is None or "://" in name else folder / name)
    if not path.is_file():
        raise StoryrayError(
            f"There is no {kind} '{name}'.{suggest(name, names)} "
            f"Give a YAML file or one of: {', '.join(names)}."
        )
    if size_of(path) > MAX_RECIPE_BYTES:
        raise StoryrayError(f"{path} is too large for a {kind} ({MAX_RECIPE_BYTES} bytes at most).")
    document = _parse(path.read_bytes(), str(path)) or {}
    if not isinstance(document, dict):
        raise StoryrayError(f"{path} is not a {kind}: it should map settings to values.")
    return path, document


def flatten_values(
    kind: type[Section],
    values: Mapping[str, Any],
    source: str = "",
    prefix: str = "",
    systems: Mapping[str, type[Section]] = {},
) -> dict[str, Any]:
    """Flattens `values` to dotted keys, and refuses a key that is not a setting of `kind`.

    The error names whichever of `systems` has that key.
    """
    known = dict(declared_fields(kind))
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        general = as_declared(key)
        inside = [key + k.removeprefix(general) for k in known if k.startswith(f"{general}.")]
        removes = general == _A_REWARD and value is None and key != f"rewards.{DISCRIMINATOR}"
        if general in known or removes:
            flat[key] = value
        elif inside and isinstance(value, Mapping | None):
            flat |= flatten_values(kind, value or {}, source, f"{key}.", systems)
        elif inside:
            raise StoryrayError(f"{source}'{key}' is a section. Set one of: {', '.join(inside)}.")
        else:
            others = [
                name for name, other in systems.items() if general in dict(declared_fields(other))
            ]
            hint = f" It belongs to the {others[0]} system." if others else suggest(general, known)
            raise StoryrayError(f"{source}There is no setting '{key}'.{hint}")
    return flat


def suggest(wrong: str, choices: Iterable[str]) -> str:
    # A key can be close as a whole, as a section, or as a last part that lacks its section.
    meanings: dict[str, list[str]] = {}
    for choice in choices:
        section, _, leaf = choice.rpartition(".")
        meanings.setdefault(leaf, []).append(choice)
        meanings |= {choice: [choice]} | ({section: [section]} if section else {})
    close = difflib.get_close_matches(wrong.lower(), meanings, n=1)
    return (
        " Did you mean " + " or ".join(f"'{key}'" for key in meanings[close[0]]) + "?"
        if close
        else ""
    )


def build(kind: type[S], flat: Mapping[str, Any]) -> S:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    try:
        return kind.model_validate(nested)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"])) or "settings"
            given = f"={flat[key]}" if isinstance(flat.get(key), str | int | float) else ""
            problems.append(f"{key}{given}: {problem['msg'].removeprefix('Value error, ')}.")
        raise StoryrayError("\n".join(problems)) from None
