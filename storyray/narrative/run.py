"""A run of the narrative agent."""

import json
import logging
from dataclasses import asdict
from functools import cached_property
from typing import Self

from storyray.data.preparation import Stories
from storyray.errors import StoryrayError
from storyray.narrative.corpus import EventCorpus, EventStory
from storyray.narrative.ddpg.networks import Actor, AgentShape
from storyray.narrative.event_space import EventSpace
from storyray.narrative.features import Features, load_parser
from storyray.narrative.settings import NarrativeSettings
from storyray.narrative.skipgram import SkipGram, SkipGramShape
from storyray.runs.files import (
    read_story_lines,
    read_tensors,
    read_text,
    write_atomically,
    write_tensors,
)
from storyray.runs.run import Run
from storyray.storage import StoragePath

log = logging.getLogger(__name__)


class NarrativeRun(Run[NarrativeSettings, EventCorpus]):
    SYSTEM, SETTINGS = "narrative", NarrativeSettings

    @cached_property
    def corpus(self) -> EventCorpus:
        """The run keeps all its stories, since it tells new ones in their sentences."""
        return EventCorpus([EventStory(**each) for each in read_story_lines(self.stories_file)])

    def held_out(self, split: str) -> list[list[str]]:
        return list(map(list, self.corpus.part(split)))

    def model_file(self, phase: str) -> StoragePath:
        return self.path / "models" / f"{'actor' if phase == 'ddpg' else phase}.safetensors"

    def prepare(
        self, stories: Stories, settings: NarrativeSettings, source: Self | None
    ) -> tuple[EventCorpus, NarrativeSettings]:
        if not self.exists and settings.skipgram.features == "dependencies" and source is None:
            load_parser()  # so that a run is not made that could never start
        given = EventCorpus.of(stories)
        lines = "".join(json.dumps(asdict(tale)) + "\n" for tale in given.stories)
        # The stories are known to be the same. Their topics train nothing, and are free to change.
        if not self.exists or read_text(self.stories_file) != lines:
            if self.evaluation_file.exists():
                log.info("The stories' topics have changed, so the run must be evaluated again.")
                self.evaluation_file.unlink()
            write_atomically(self.stories_file, lines)
        events, topics = len(given.training_events), len(given.topics)
        log.info(f"{stories.summary} {events} events, on {topics} topic{'s' * (topics > 1)}.")
        return given, settings

    def save_events(self, space: EventSpace) -> None:
        tensors = space.skipgram.state_dict() | {"worded": space.worded, "vectors": space.vectors}
        notes = {"shape": asdict(space.skipgram.shape), "features": asdict(space.features)}
        write_tensors(self.model_file("skipgram"), tensors, notes)

    def load_events(self) -> EventSpace:
        tensors, notes = read_tensors(self._finished("skipgram"))
        worded, vectors = tensors.pop("worded"), tensors.pop("vectors")
        skipgram = SkipGram(SkipGramShape(**notes["shape"]))
        skipgram.load_state_dict(tensors)
        features, sentences = Features(**notes["features"]), self.corpus.events
        return EventSpace(features, skipgram.requires_grad_(False), sentences, worded, vectors)

    def save_actor(self, actor: Actor) -> None:
        write_tensors(self.model_file("ddpg"), actor.state_dict(), {"shape": asdict(actor.shape)})

    def load_actor(self) -> Actor:
        tensors, notes = read_tensors(self._finished("ddpg"))
        actor = Actor(AgentShape(**notes["shape"]))
        actor.load_state_dict(tensors)
        return actor

    @property
    def stories_file(self) -> StoragePath:
        return self.path / "data" / "stories.jsonl"

    def _finished(self, phase: str) -> StoragePath:
        if phase not in self.results:
            raise StoryrayError(
                f"{self.path} has not finished its {phase} phase. Its `train` command resumes it."
            )
        return self.model_file(phase)
