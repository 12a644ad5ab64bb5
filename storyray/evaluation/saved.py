"""Saves and loads a run's `evaluation.json`."""

import logging
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from storyray.errors import StoryrayError
from storyray.runs.files import read_text, write_atomically
from storyray.runs.run import Run

log = logging.getLogger(__name__)
Kind = TypeVar("Kind")


def save(evaluation: object, run: Run[Any, Any]) -> None:
    try:
        write_atomically(run.evaluation_file, TypeAdapter(type(evaluation)).dump_json(evaluation))
    except StoryrayError as error:
        log.warning(f"{error} The report will have to measure the run again.")


def load(kind: type[Kind], run: Run[Any, Any]) -> Kind | None:
    """Returns None if the file is missing or damaged, since an evaluation can be made again."""
    try:
        return TypeAdapter(kind).validate_json(read_text(run.evaluation_file))
    except (StoryrayError, ValidationError):
        return None
