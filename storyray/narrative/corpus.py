"""A narrative run's stories, as sequences of events. An event is a distinct sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from storyray.errors import StoryrayError

Stories = Sequence[Sequence[str]]


@dataclass(frozen=True)
class EventStory:
    sentences: Sequence[str]
    topic: str
    split: str


@dataclass(frozen=True)
class EventCorpus:
    """All of a run's stories. An event's id is its index in `events`, training events first."""

    stories: Sequence[EventStory]

    def split(self, name: str) -> Stories:
        return [story.sentences for story in self.stories if story.split == name]

    @cached_property
    def training_events(self) -> list[str]:
        return list(dict.fromkeys(text for story in self.split("training") for text in story))

    @cached_property
    def events(self) -> list[str]:
        sentences = (text for story in self.stories for text in story.sentences)
        return list(dict.fromkeys([*self.training_events, *sentences]))

    def encode(self, stories: Stories) -> list[list[int]]:
        ids = {text: index for index, text in enumerate(self.events)}
        return [[ids[text] for text in story] for story in stories]

    @property
    def topics(self) -> list[str]:
        return sorted({story.topic for story in self.stories})

    def on_topic(self, topic: str | None) -> Stories:
        """Returns the training stories of a topic, in any letter case, or all of them for None."""
        training = [story for story in self.stories if story.split == "training"]
        known = sorted({story.topic for story in training})
        if topic is not None and topic.casefold() not in known:
            raise StoryrayError(
                f"There is no topic {topic!r}. The run has: {', '.join(map(repr, known[:50]))}."
            )
        return [s.sentences for s in training if topic is None or s.topic == topic.casefold()]
