"""Exports a narrative agent, with the stories whose sentences it tells."""

from pathlib import Path

from storyray.narrative.run import NarrativeRun
from storyray.runs.export import copy_file, write_description


def export_narrator(run: NarrativeRun, folder: Path) -> None:
    run.load_actor()  # which refuses a run that has not finished
    made = NarrativeRun(folder)
    for phase in run.settings.PHASES:
        copy_file(run.model_file(phase), made.model_file(phase))
    copy_file(run.stories_file, made.stories_file)
    write_description(run, folder)
