"""`storyray study`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from storyray.endings.evaluation.study_scores import score_endings
from storyray.endings.evaluation.study_sheets import Key, create_ending_study
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.evaluation.study_answers import read_answers
from storyray.narrative.evaluation.study import (
    NarrativeKey,
    create_narrative_study,
    score_narratives,
)
from storyray.narrative.run import NarrativeRun
from storyray.runs.files import read_text
from storyray.runs.output_folder import filling, require_empty_folder
from storyray.storage import StoragePath
from storyray.systems.runs import open_run

log = logging.getLogger(__name__)

_MAX_RATERS = 100
_PUBLISHED_SIZES = {"endings": (100, 3), "narrative": (10, 20)}  # stories and raters
_KEYS: TypeAdapter[Key | NarrativeKey] = TypeAdapter(Key | NarrativeKey)


def create_study(
    run: str | StoragePath,
    out: str | Path,
    *,
    data: str | Path | None = None,
    stories: int | None = None,
    raters: int | None = None,
    seed: int = 0,
) -> Path:
    """Writes the sheets of a blind study, as the run's paper designed it. Returns their folder.

    `stories` and `raters` default to the paper's. Endings are written for random test stories, or
    for the contexts in `data`.
    """
    folder, opened = require_empty_folder(out, ", and may hold ratings"), open_run(run)
    stories = _PUBLISHED_SIZES[opened.SYSTEM][0] if stories is None else stories
    raters = _PUBLISHED_SIZES[opened.SYSTEM][1] if raters is None else raters
    if stories < 1 or not 1 <= raters <= _MAX_RATERS:
        raise StoryrayError(f"A study needs a story or more, and from 1 to {_MAX_RATERS} raters.")
    with filling(folder) as partial:
        if isinstance(opened, EndingRun):
            create_ending_study(opened, partial, data, stories, raters, seed)
        elif data is None:
            create_narrative_study(NarrativeRun(opened.path), partial, stories, raters, seed)
        else:
            raise StoryrayError("--input gives contexts for endings. A narrative run takes none.")
    return folder / "sheets"


def score_study(study: str | Path, sheets: Sequence[str | Path] = ()) -> dict[str, Any]:
    """Scores `sheets`, which are files or folders, or else those in the study's own folder."""
    folder = Path(study).expanduser()
    key, paths = load_key(folder), [Path(sheet) for sheet in sheets] or [folder / "sheets"]
    answers = read_answers(key.questions, paths)
    metrics = (
        score_endings(key, answers) if isinstance(key, Key) else score_narratives(key, answers)
    )
    if not metrics["answered"]:
        raise StoryrayError(f"No row of {', '.join(map(str, paths))} has an answer yet.")
    if metrics["blank"]:
        log.warning(f"{metrics['blank']} rows have no answer, and {metrics['answered']} have one.")
    if metrics.get("unpaired"):
        log.warning(f"Left out {metrics['unpaired']} scores whose story's other ending has none.")
    return metrics


def load_key(folder: Path) -> Key | NarrativeKey:
    file = folder / "key.json"
    if not file.is_file():
        raise StoryrayError(f"{folder} has no key.json. Give the --out of `study create`.")
    try:
        return _KEYS.validate_json(read_text(file))
    except ValidationError:
        raise StoryrayError(f"{file} is damaged: it is not a study's key.") from None
