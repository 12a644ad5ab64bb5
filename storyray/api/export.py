"""`storyray export`."""

import logging
from pathlib import Path

from storyray.api.evaluate import saved_findings
from storyray.endings.export import export_endings
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.evaluation.model_card import model_card
from storyray.narrative.export import export_narrator
from storyray.narrative.run import NarrativeRun
from storyray.runs.files import write_atomically
from storyray.runs.output_folder import filling, require_empty_folder
from storyray.storage import StoragePath
from storyray.systems.runs import open_run

log = logging.getLogger(__name__)


def export(run: str | StoragePath, out: str | Path, *, stage: str | None = None) -> Path:
    """Writes a model folder to share, whole or not at all. `stage` is by default the last."""
    opened, folder = open_run(run).require_not_export(), require_empty_folder(out)
    with filling(folder) as partial:
        if isinstance(opened, EndingRun):
            export_endings(opened, stage := opened.models.choose_stage(stage), partial)
        elif stage is None:
            export_narrator(NarrativeRun(opened.path), partial)
            log.info("The export holds the run's stories, since the agent uses their sentences.")
        else:
            raise StoryrayError("A narrative run has no stages. Leave out --stage.")
        write_atomically(partial / "README.md", model_card(opened, stage, saved_findings(opened)))
    return folder
