"""Lists the settings for people to read, from their declarations."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from storyray.config.loading import declared_fields, flatten
from storyray.config.section import Section

_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def describe(settings: Section) -> str:
    return "\n".join(
        f"{key}={value}  ({allowed})\n" + textwrap.indent(textwrap.fill(meaning, 90), "    ")
        for key, value, allowed, meaning in _entries(settings)
    )


def markdown_table(name: str, settings: Section) -> str:
    rows = [
        f"| `{key}` | {value} | {allowed} | {meaning} |"
        for key, value, allowed, meaning in _entries(settings)
    ]
    return "\n".join([f"| setting | in `{name}` | allowed | meaning |", "|---|---|---|---|", *rows])


def _entries(settings: Section) -> Iterator[tuple[str, str, str, str]]:
    values = flatten(settings)
    for key, field in declared_fields(type(settings)):
        value = json.dumps(values.get(key, field.default)).strip('"')
        yield key, value, _allowed(field), str(field.description)


def _allowed(field: FieldInfo) -> str:
    kinds: tuple[Any, ...] = get_args(field.annotation) or (field.annotation,)
    kinds = tuple(
        each
        for kind in kinds
        for each in (get_args(kind) if get_origin(kind) is Literal else [kind])
    )
    names = ["null" if kind is type(None) else getattr(kind, "__name__", kind) for kind in kinds]
    limits = [
        f"{sign} {getattr(bound, name)}"
        for bound in field.metadata
        for name, sign in _BOUNDS.items()
        if hasattr(bound, name)
    ]
    return ", ".join([" or ".join(names), *limits])
