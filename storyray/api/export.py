"""`storyray export`."""

import logging
from pathlib import Path
from typing import Any

from storyray.endings.evaluation.comparison import Comparison, EvaluatedRun
from storyray.endings.evaluation.results import Evaluation
from storyray.endings.evaluation.verdict import findings
from storyray.endings.export import export_endings
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.evaluation.findings import Findings
from storyray.evaluation.model_card import model_card
from storyray.narrative.evaluation.comparison import NarrativeComparison
from storyray.narrative.evaluation.evaluator import NarrativeEvaluation
from storyray.narrative.export import export_narrator
from storyray.narrative.run import NarrativeRun
from storyray.runs.files import write_atomically
from storyray.runs.output_folder import filling, require_empty_folder
from storyray.runs.run import Run
from storyray.storage import StoragePath
from storyray.systems.runs import open_run

log = logging.getLogger(__name__)


def export(run: str | StoragePath, out: str | Path, *, stage: str | None = None) -> Path:
    """Writes a model folder to share, whole or not at all. `stage` is by default the last."""
    opened, folder = open_run(run).require_not_export(), require_empty_folder(out)
    with filling(folder) as partial:
        if isinstance(opened, EndingRun):
            stage = _of_endings(opened, stage, partial)
        else:
            _of_narrator(NarrativeRun(opened.path), stage, partial)
        write_atomically(partial / "README.md", model_card(opened, stage, _findings(opened)))
    return folder


def _of_endings(run: EndingRun, wanted: str | None, folder: Path) -> str:
    export_endings(run, stage := run.models.choose_stage(wanted), folder)
    if run.settings.generator.pretrained and not run.settings.decoding.searches_greedily:
        log.warning("`transformers` will decode it greedily, and not as the run's `decoding` says.")
    return stage


def _of_narrator(run: NarrativeRun, stage: str | None, folder: Path) -> None:
    if stage is not None:
        raise StoryrayError("A narrative run has no stages. Leave out --stage.")
    export_narrator(run, folder)
    log.info("The export holds the run's stories, since the agent tells in their sentences.")


def _findings(run: Run[Any, Any]) -> Findings | None:
    if isinstance(run, EndingRun) and (written := Evaluation.saved(run)):
        return findings(Comparison([EvaluatedRun(run, written)]))
    if isinstance(run, NarrativeRun) and (told := NarrativeEvaluation.saved(run)):
        return NarrativeComparison([run], [told]).findings()
    return None
