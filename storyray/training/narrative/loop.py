"""The narrative agent's two phases, as lessons of a course."""

from collections.abc import Callable

import torch

from storyray.data.anthology import Anthology
from storyray.models.hardware import using_threads
from storyray.runs.narrative import NarrativeRun
from storyray.training.course import Course, Lesson
from storyray.training.ddpg.backend import DDPGBackend, MakeEnvs
from storyray.training.narrative.embedding import Embedding
from storyray.training.narrative.telling import Telling
from storyray.training.progress import Progress
from storyray.training.team import Team


def train_narrative(
    run: NarrativeRun,
    anthology: Anthology,
    start: Callable[[MakeEnvs], DDPGBackend],
    report: Callable[[Progress], None],
    resumed: bool,
    until: str | None = None,
) -> None:
    """`start` is called when DDPG begins. It all runs on CPUs, since the networks are small."""
    team = Team(torch.device("cpu"))

    def lesson_of(name: str, _: int) -> Lesson:
        if name == "skipgram":
            return Embedding(run, anthology, team)
        return Telling(run, anthology, team, start)

    with using_threads(run.settings.resources.threads):
        Course(run, team, report).follow(lesson_of, resumed, until)
