"""The folder of a narrative run: its stories, its event embeddings and its actor."""

import json
import logging
from dataclasses import asdict
from functools import cached_property
from typing import Self

from storyray.data.preparation import Stories
from storyray.data.splitting import SPLITS
from storyray.errors import StoryrayError
from storyray.narrative.corpus import EventCorpus, EventStory
from storyray.narrative.ddpg.networks import Actor, AgentShape
from storyray.narrative.event_space import EventSpace
from storyray.narrative.features import Features, load_parser
from storyray.narrative.settings import NarrativeSettings
from storyray.narrative.skipgram import SkipGram, SkipGramShape
from storyray.runs import files
from storyray.runs.run import Run
from storyray.storage import StoragePath

log = logging.getLogger(__name__)


class NarrativeRun(Run[NarrativeSettings, EventCorpus]):
    SYSTEM, SETTINGS = "narrative", NarrativeSettings

    @cached_property
    def corpus(self) -> EventCorpus:
        """All the stories. The run stores them, since it builds new ones from their sentences."""
        return EventCorpus([EventStory(**row) for row in files.read_story_lines(self.stories_file)])

    def held_out(self, split: str) -> list[list[str]]:
        return list(map(list, self.corpus.split(split)))

    def model_file(self, phase: str) -> StoragePath:
        return self.path / "models" / f"{'actor' if phase == 'ddpg' else phase}.safetensors"

    def prepare(
        self, stories: Stories, settings: NarrativeSettings, source: Self | None
    ) -> tuple[EventCorpus, NarrativeSettings]:
        if not self.exists and settings.skipgram.features == "dependencies" and source is None:
            load_parser()  # so that a run is not made that could never start
        rows = zip(stories.table, stories.split, strict=True)
        corpus = EventCorpus(
            [EventStory(row["sentences"], row["topic"].casefold(), SPLITS[i]) for row, i in rows]
        )
        lines = "".join(json.dumps(asdict(story)) + "\n" for story in corpus.stories)
        # The text is already known to match. Topics do not affect training, so they may change.
        if not self.exists or files.read_text(self.stories_file) != lines:
            if self.evaluation_file.exists():
                log.info("The stories' topics have changed, so the run must be evaluated again.")
                self.evaluation_file.unlink()
            files.write_atomically(self.stories_file, lines)
        events, topics = len(corpus.training_events), len(corpus.topics)
        log.info(f"{stories.summary} {events} events, on {topics} topic{'s' * (topics > 1)}.")
        return corpus, settings

    def save_events(self, space: EventSpace) -> None:
        tensors = {"worded": space.raw_vectors, "vectors": space.vectors}
        notes = {"shape": asdict(space.skipgram.shape), "features": asdict(space.features)}
        files.write_tensors(
            self.model_file("skipgram"), space.skipgram.state_dict() | tensors, notes
        )

    def load_events(self) -> EventSpace:
        tensors, notes = files.read_tensors(self._finished_model("skipgram"))
        raw, vectors = tensors.pop("worded"), tensors.pop("vectors")
        skipgram = SkipGram(SkipGramShape(**notes["shape"]))
        skipgram.load_state_dict(tensors)
        features, sentences = Features(**notes["features"]), self.corpus.events
        return EventSpace(features, skipgram.requires_grad_(False), sentences, raw, vectors)

    def save_actor(self, actor: Actor) -> None:
        files.write_tensors(
            self.model_file("ddpg"), actor.state_dict(), {"shape": asdict(actor.shape)}
        )

    def load_actor(self) -> Actor:
        tensors, notes = files.read_tensors(self._finished_model("ddpg"))
        actor = Actor(AgentShape(**notes["shape"]))
        actor.load_state_dict(tensors)
        return actor

    @property
    def stories_file(self) -> StoragePath:
        return self.path / "data" / "stories.jsonl"

    def _finished_model(self, phase: str) -> StoragePath:
        if phase not in self.results:
            raise StoryrayError(
                f"{self.path} has not finished its {phase} phase. Its `train` command resumes it."
            )
        return self.model_file(phase)
