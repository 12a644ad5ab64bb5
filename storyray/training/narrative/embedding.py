"""Phase 1: SkipGram learns what each event's neighbours are."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from storyray.data.anthology import Anthology
from storyray.data.events import EventSpace
from storyray.data.features import Features
from storyray.models.narrative.repertoire import Repertoire
from storyray.models.narrative.skipgram import Pairs, SkipGram, SkipGramShape
from storyray.models.randomness import derive_seed, example_keys, seeded
from storyray.runs.narrative import NarrativeRun
from storyray.training.course import Lesson
from storyray.training.learner import Learner, pretraining_rate
from storyray.training.meter import Meter
from storyray.training.progress import format_sample
from storyray.training.team import Team

_WEIGHT_DECAY = 0.1


class Embedding(Lesson):
    def __init__(self, run: NarrativeRun, anthology: Anthology, team: Team) -> None:
        settings = run.settings
        self._run, self._anthology = run, anthology
        self._settings, self._seed = settings.skipgram, settings.seed
        self._features = Features.learn(settings.skipgram.features, anthology.training_events)
        self._bags = self._features.bags(anthology.events)
        self._stories = anthology.numbered(anthology.part("training"))
        self._pairs = _PairSource(self._stories)
        sizes = len(self._features.weights), len(anthology.training_events)
        with seeded(settings.seed, "skipgram"):
            self._network = SkipGram(
                SkipGramShape(*sizes, self._settings.width, self._settings.whole_story)
            )
        self._learner = Learner(self._network, team, _WEIGHT_DECAY)
        self.steps, self.meter = settings.skipgram.steps, Meter(team)
        self.every = math.ceil(self.steps / settings.logging.validations)
        self.state = {"skipgram": self._learner}

    def step(self, index: int) -> None:
        settings, name = self._settings, (self._seed, "skipgram", index)
        pairs = self._pairs.draw(settings.batch_size, derive_seed(*name))
        keys = example_keys(settings.batch_size, *name)
        losses = self._network.losses(self._bags, pairs, keys, settings.dropout)
        rate = pretraining_rate(settings.learning_rate, index, self.steps)
        self._learner.update(torch.stack(list(losses.values())).sum(), rate)
        for term, loss in losses.items():
            self.meter.add(f"{term}_loss", loss)

    def validate(self, done: int) -> dict[str, float]:
        return self._measure("validation")

    def consider(self, done: int, figures: Mapping[str, float]) -> None:
        """It keeps its last model."""

    def sample(self) -> str:
        events = self._anthology.events
        ((first, *_),) = self._anthology.numbered(self._anthology.part("validation")[:1])
        repertoire = self._repertoire()
        scores = repertoire.affinity(torch.tensor([first]))[0] + repertoire.counts.log()
        scores[first] = -math.inf
        return format_sample(events[first], events[int(scores.argmax())])

    def conclude(self) -> dict[str, float]:
        return self._measure("test")

    def save(self) -> None:
        self._run.save_events(self._space())

    @torch.no_grad()
    def _space(self) -> EventSpace:
        worded = self._network(self._bags)
        return EventSpace.of(self._features, self._network, worded, self._anthology)

    def _repertoire(self) -> Repertoire:
        return Repertoire.of(self._network, self._space().vectors, self._stories)

    def _measure(self, split: str) -> dict[str, float]:
        """How often the next event is nearer to the expected one than another of its story is."""
        repertoire, wins, contests = self._repertoire(), 0.0, 0
        for story in map(torch.tensor, self._anthology.numbered(self._anthology.part(split))):
            expected = repertoire.split(repertoire.expected("mean", story[:-1])).meaning
            nearness = expected @ repertoire.parts.meaning[story].T
            wins += float((nearness.diagonal(1)[:, None] > nearness).sum())
            contests += (len(story) - 1) ** 2
        return {"next_event": wins / contests}


class _PairSource:
    def __init__(self, stories: list[list[int]]) -> None:
        sizes = np.array([len(story) for story in stories])
        self._events = torch.from_numpy(np.concatenate(stories))
        self._size = sizes.repeat(sizes)
        self._position = np.concatenate([np.arange(size) for size in sizes])
        self._place = torch.from_numpy(self._position / (self._size - 1)).float()
        self._followed = np.flatnonzero(self._position < self._size - 1)

    def draw(self, count: int, seed: int) -> Pairs:
        rng = np.random.default_rng(seed)
        first = rng.choice(self._followed, count)
        size, position = self._size[first], self._position[first]
        mate = first - position + (position + rng.integers(1, size)) % size
        events, place = self._events, self._place
        return Pairs(events[first], events[first + 1], events[mate], place[first], place[mate])
