"""Builds the narrative agent's two phases, and hands them to the training loop."""

from collections.abc import Callable

import torch

from storyray.models.hardware import using_threads
from storyray.narrative.corpus import EventCorpus
from storyray.narrative.ddpg.backend import DDPGBackend, MakeEnvs
from storyray.narrative.run import NarrativeRun
from storyray.narrative.training.ddpg_phase import DDPGPhase
from storyray.narrative.training.skipgram_phase import SkipGramPhase
from storyray.training.data_parallel import DistContext
from storyray.training.loop import TrainLoop
from storyray.training.phase import Phase
from storyray.training.progress import Progress


def train_narrative(
    run: NarrativeRun,
    corpus: EventCorpus,
    start_backend: Callable[[MakeEnvs], DDPGBackend],
    report: Callable[[Progress], None],
    resumed: bool,
    until: str | None = None,
) -> None:
    """Trains on the CPU, as the networks are small. `start_backend` is called when DDPG begins."""
    dist = DistContext(torch.device("cpu"))

    def make_phase(name: str, _: int) -> Phase:
        if name == "skipgram":
            return SkipGramPhase(run, corpus, dist)
        return DDPGPhase(run, corpus, dist, start_backend)

    with using_threads(run.settings.resources.threads):
        TrainLoop(run, dist, report).fit(make_phase, resumed, until)
