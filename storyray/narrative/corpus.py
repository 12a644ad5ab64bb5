"""A narrative run's stories, as sequences of numbered events."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from storyray.data.preparation import Stories
from storyray.data.splitting import SPLITS
from storyray.errors import StoryrayError


@dataclass(frozen=True)
class EventStory:
    sentences: Sequence[str]
    topic: str
    split: str


@dataclass(frozen=True)
class EventCorpus:
    """An event is a distinct sentence. Those of the training stories are numbered first."""

    stories: Sequence[EventStory]

    @classmethod
    def of(cls, stories: Stories) -> "EventCorpus":
        rows = zip(stories.table, stories.split, strict=True)
        return cls(
            [
                EventStory(row["sentences"], row["topic"].casefold(), SPLITS[part])
                for row, part in rows
            ]
        )

    def part(self, split: str) -> list[Sequence[str]]:
        return [tale.sentences for tale in self.stories if tale.split == split]

    @cached_property
    def training_events(self) -> list[str]:
        return list(dict.fromkeys(text for story in self.part("training") for text in story))

    @cached_property
    def events(self) -> list[str]:
        every = (text for tale in self.stories for text in tale.sentences)
        return list(dict.fromkeys([*self.training_events, *every]))

    def numbered(self, stories: Sequence[Sequence[str]]) -> list[list[int]]:
        numbers = {text: number for number, text in enumerate(self.events)}
        return [[numbers[text] for text in story] for story in stories]

    @property
    def topics(self) -> list[str]:
        return sorted({tale.topic for tale in self.stories})

    def on_topic(self, topic: str | None) -> list[Sequence[str]]:
        """The training stories of a topic, whatever its letter case, or all of them."""
        training = [tale for tale in self.stories if tale.split == "training"]
        found = [t for t in training if topic is None or t.topic == topic.casefold()]
        if not found:
            known = sorted({tale.topic for tale in training})
            raise StoryrayError(
                f"There is no topic {topic!r}. The run has: {', '.join(map(repr, known[:50]))}."
            )
        return [tale.sentences for tale in found]
