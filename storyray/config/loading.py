"""Turns YAML files and `key=value` overrides into validated settings."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from storyray.config.formats import FORMAT, earlier_values
from storyray.config.rewards import DISCRIMINATOR
from storyray.config.section import Section
from storyray.config.settings import Settings
from storyray.errors import StoryrayError
from storyray.storage import StoragePath, locate, size_of

S = TypeVar("S", bound=Section)
Layer = tuple[str, Mapping[str, Any]]  # where some settings come from, and their values


MAX_RECIPE_BYTES = 64 * 1024
_REWARD_KEY = "rewards.NAME"
# YAML would read `---` and `###` as null, `[A-Z]+` as a broken list, and a column `1` as a number.
_VERBATIM = re.compile(r"data\.(separator|columns\.\w+)")
_NULL_OR_QUOTED = re.compile(r"""null|'.*'|".*\"""")


def stored_values(file: StoragePath) -> dict[str, Any]:
    """Reads a run's own settings. It follows no `extends`, which could fetch any other file."""
    return read_document(str(file), None, None, "recipe")[1]


def stored_settings(cls: type[S], file: StoragePath, run_format: int = FORMAT) -> S:
    return build(cls, flatten_values(cls, stored_values(file), f"{file}: "), run_format)


def fill_in(cls: type[Section], flat: Mapping[str, Any], run_format: int) -> dict[str, Any]:
    """Adds an earlier format's values for the settings that `flat` lacks."""
    if run_format == FORMAT:
        return dict(flat)
    kind = cls.model_fields["system"].default if issubclass(cls, Settings) else "sweep"
    rewards = {found[1] for key in flat if (found := re.match(r"rewards\.([^.]+)\.", key))}
    known, filled = dict(declared_fields(cls)), dict(flat)
    for key, value in earlier_values(kind, run_format).items():
        if as_declared(key) in known:
            for name in rewards - {DISCRIMINATOR} if "NAME" in key else [""]:
                filled.setdefault(key.replace("NAME", name), value)
    return filled


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise StoryrayError(f"'{override}' is not a setting. Write settings as key=value.")
    if _VERBATIM.fullmatch(key.strip()) and not _NULL_OR_QUOTED.fullmatch(text):
        return key.strip(), text
    return key.strip(), _parse(text, f"'{override}'")


def replace(settings: S, changes: Mapping[str, Any], run_format: int = FORMAT) -> S:
    """Returns a copy of `settings` with the dotted keys of `changes` set."""
    cls = type(settings)
    return build(cls, overlay(flatten(settings), flatten_values(cls, changes)), run_format)


def overlay(flat: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `changes` to flat settings. Setting a reward to null removes it."""
    removed = [key for key in changes if as_declared(key) == _REWARD_KEY]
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
    """Yields each setting's dotted key and field. NAME stands for the name of a reward."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from declared_fields(type(field.default), f"{prefix}{name}.")
        elif get_origin(field.annotation) is dict:
            yield from declared_fields(get_args(field.annotation)[1], f"{prefix}{name}.NAME.")
        else:
            yield prefix + name, field


def as_declared(key: str) -> str:
    """Replaces the name of a reward in `key` with NAME."""
    return re.sub(r"^rewards\.[^.]+", _REWARD_KEY, key)


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, which YAML would let pass, and aliases that expand too far."""

    def construct_document(self, node: yaml.Node) -> Any:
        pending = [node]
        for _ in range(MAX_RECIPE_BYTES):
            if not pending:
                return super().construct_document(node)
            match last := pending.pop():
                case yaml.MappingNode():
                    pending += [part for pair in last.value for part in pair]
                case yaml.SequenceNode():
                    pending += last.value
            if len(pending) > MAX_RECIPE_BYTES:
                break
        raise yaml.MarkedYAMLError(None, None, "its aliases expand too far", node.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                problem = f"'{key.value}' is set twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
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
    name: str, folder: StoragePath | None, bundled: Path | None, noun: str
) -> tuple[StoragePath, dict[str, Any]]:
    """Reads a `bundled` file by its bare name, or else a YAML file relative to `folder`."""
    names = sorted(path.stem for path in bundled.glob("*.yaml")) if bundled else []
    if bundled and name in names:
        path: StoragePath = bundled / f"{name}.yaml"
    else:
        path = locate(name if folder is None or "://" in name else folder / name)
    if not path.is_file():
        raise StoryrayError(
            f"There is no {noun} '{name}'.{suggest(name, names)} "
            f"Give a YAML file or one of: {', '.join(names)}."
        )
    if size_of(path) > MAX_RECIPE_BYTES:
        raise StoryrayError(f"{path} is too large for a {noun} ({MAX_RECIPE_BYTES} bytes at most).")
    document = _parse(path.read_bytes(), str(path)) or {}
    if not isinstance(document, dict):
        raise StoryrayError(f"{path} is not a {noun}: it should map settings to values.")
    return path, document


def flatten_values(
    cls: type[Section],
    values: Mapping[str, Any],
    source: str = "",
    prefix: str = "",
    systems: Mapping[str, type[Section]] = {},
) -> dict[str, Any]:
    """Flattens `values` to dotted keys, and refuses a key that is not a setting of `cls`.

    The error names whichever of `systems` has that key.
    """
    known = dict(declared_fields(cls))
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        declared_key = as_declared(key)
        inside = [
            key + k.removeprefix(declared_key) for k in known if k.startswith(f"{declared_key}.")
        ]
        removes = (
            declared_key == _REWARD_KEY and value is None and key != f"rewards.{DISCRIMINATOR}"
        )
        if declared_key in known or removes:
            flat[key] = value
        elif inside and isinstance(value, Mapping | None):
            flat |= flatten_values(cls, value or {}, source, f"{key}.", systems)
        elif inside:
            raise StoryrayError(f"{source}'{key}' is a section. Set one of: {', '.join(inside)}.")
        else:
            others = [
                name
                for name, other in systems.items()
                if declared_key in dict(declared_fields(other))
            ]
            hint = (
                f" It belongs to the {others[0]} system."
                if others
                else suggest(declared_key, known)
            )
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
    return f" Did you mean {' or '.join(map(repr, meanings[close[0]]))}?" if close else ""


def build(cls: type[S], flat: Mapping[str, Any], run_format: int = FORMAT) -> S:
    """Validates dotted settings over `run_format`'s defaults. The error lists every problem."""
    nested: dict[str, Any] = {}
    for key, value in fill_in(cls, flat, run_format).items():
        *sections, name = key.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    try:
        return cls.model_validate(nested)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"])) or "settings"
            given = f"={flat[key]}" if isinstance(flat.get(key), str | int | float) else ""
            problems.append(f"{key}{given}: {problem['msg'].removeprefix('Value error, ')}.")
        raise StoryrayError("\n".join(problems)) from None
