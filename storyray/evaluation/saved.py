"""A run's saved evaluation, and which runs may be evaluated together."""

import logging
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from storyray.config.loading import flatten
from storyray.config.settings import is_operational
from storyray.errors import StoryrayError
from storyray.runs.files import read_text, write_atomically
from storyray.runs.run import Run

log = logging.getLogger(__name__)
Kind = TypeVar("Kind")


_NO_PART_OF_A_SETUP = ("seed", "adversarial.shuffle_rewards", "precision")


def save(evaluation: object, run: Run[Any, Any]) -> None:
    try:
        write_atomically(run.evaluation_file, TypeAdapter(type(evaluation)).dump_json(evaluation))
    except StoryrayError as error:
        log.warning(f"{error} The report will have to measure the run again.")


def load(kind: type[Kind], run: Run[Any, Any]) -> Kind | None:
    """None when it is missing or damaged, since it can be made again."""
    try:
        return TypeAdapter(kind).validate_json(read_text(run.evaluation_file))
    except (StoryrayError, ValidationError):
        return None


def setup_of(run: Run[Any, Any]) -> dict[str, Any]:
    """What runs must share to be seeds and controls of each other."""
    settings = flatten(run.settings).items()
    data = {"their stories": run.record["data"]["sha256"], "their split": run.data_rules}
    return data | {
        key: value
        for key, value in settings
        if not (key in _NO_PART_OF_A_SETUP or is_operational(key))
    }
