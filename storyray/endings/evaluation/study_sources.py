"""Chooses a study's stories, and the models that end them."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from storyray.data.reading import read_stories
from storyray.endings.inference import UNTUNED, EndingModel, Sentences
from storyray.endings.model_store import STAGES
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.models.policy import Sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A stage of a run."""

    run: EndingRun
    stage: str

    def __post_init__(self) -> None:
        if self.stage == UNTUNED:
            self.run.require_untuned()
        else:
            self.run.models.choose_stage(self.stage)

    def write(
        self, contexts: Sequence[Sentences], samples: int, sampling: Sampling | None, seed: int
    ) -> list[list[str]]:
        """Returns the endings that `generate` gives for each context."""
        model = EndingModel(self.run, self.stage)
        written = model.complete(contexts, samples, sampling=sampling, seed=seed, scored=False)
        return [[ending.text for ending in completion.endings] for completion in written]


def name_sources(runs: Mapping[str, EndingRun], stages: Sequence[str]) -> dict[str, Source]:
    """Names each source by its stage or, among several runs, as RUN:STAGE."""
    if len({str(run.path) for run in runs.values()}) < len(runs):
        raise StoryrayError("The same run is given twice. Give each run once.")
    in_order = [stage for stage in (UNTUNED, *STAGES) if stage in stages]
    return {
        f"{name.rstrip('/')}:{stage}" if len(runs) > 1 else stage: Source(run, stage)
        for name, run in runs.items()
        for stage in dict.fromkeys([*in_order, *stages] or STAGES)
    }


def choose_contexts(
    runs: Sequence[EndingRun], data: str | Path | None, stories: int, seed: int
) -> list[tuple[str, ...]]:
    """Samples the contexts of `data`, or else of the test stories that every run held out."""
    if data is None:
        first, *others = (
            dict.fromkeys(tuple(story[:-1]) for story in run.held_out("test")) for run in runs
        )
        pool = [context for context in first if all(context in other for other in others)]
        if not pool:
            raise StoryrayError("These runs share no test story. Give contexts with --input.")
    else:
        pool = list(dict.fromkeys(story.context for story in read_stories(data)))
    if len(pool) < stories:
        log.warning(f"There are only {len(pool)} different stories, so the study has that many.")
    return random.Random(seed).sample(pool, min(stories, len(pool)))
