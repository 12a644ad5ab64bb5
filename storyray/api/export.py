"""`storyray export`."""

import logging
from pathlib import Path

from storyray.errors import StoryrayError
from storyray.evaluation.card import model_card
from storyray.runs.endings import EndingRun
from storyray.runs.exporting import export_endings, export_narrator
from storyray.runs.files import write_atomically
from storyray.runs.narrative import NarrativeRun
from storyray.runs.staging import empty_folder, filling
from storyray.runs.systems import open_run
from storyray.storage import Place

log = logging.getLogger(__name__)


def export(run: str | Place, out: str | Path, *, stage: str | None = None) -> Path:
    """Writes a model folder to share, whole or not at all. `stage` is by default the last."""
    opened, folder = open_run(run).require_whole(), empty_folder(out)
    with filling(folder) as partial:
        if isinstance(opened, EndingRun):
            stage = _of_endings(opened, stage, partial)
        else:
            _of_narrator(NarrativeRun(opened.path), stage, partial)
        write_atomically(partial / "README.md", model_card(opened, stage))
    return folder


def _of_endings(run: EndingRun, wanted: str | None, folder: Path) -> str:
    export_endings(run, stage := run.networks.choose_stage(wanted), folder)
    if run.settings.generator.pretrained and not run.settings.decoding.searches_greedily:
        log.warning("`transformers` will decode it greedily, and not as the run's `decoding` says.")
    return stage


def _of_narrator(run: NarrativeRun, stage: str | None, folder: Path) -> None:
    if stage is not None:
        raise StoryrayError("A narrative run has no stages. Leave out --stage.")
    export_narrator(run, folder)
    log.info("The export holds the run's stories, since the agent tells in their sentences.")
