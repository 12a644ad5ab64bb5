"""Exports a narrative agent, with the stories whose sentences it uses."""

from pathlib import Path

from storyray.narrative.run import NarrativeRun
from storyray.runs.export import write_description
from storyray.runs.files import copy_file


def export_narrator(run: NarrativeRun, folder: Path) -> None:
    run.load_actor()  # raises if the run has not finished
    exported = NarrativeRun(folder)
    for phase in run.settings.PHASES:
        copy_file(run.model_file(phase), exported.model_file(phase))
    copy_file(run.stories_file, exported.stories_file)
    write_description(run, folder)
