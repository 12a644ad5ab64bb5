"""Phase 1: SkipGram learns what each event's neighbours are."""

import math

import numpy as np
import torch

from storyray.models.randomness import derive_seed, example_keys, seeded
from storyray.narrative.corpus import EventCorpus
from storyray.narrative.event_space import EventSpace
from storyray.narrative.event_table import EventTable
from storyray.narrative.features import Features
from storyray.narrative.run import NarrativeRun
from storyray.narrative.skipgram import Pairs, SkipGram, SkipGramShape
from storyray.training.data_parallel import DistContext
from storyray.training.meter import Meter
from storyray.training.phase import Phase, Split
from storyray.training.progress import format_sample
from storyray.training.train_state import TrainState, warmup_stable_decay

_WEIGHT_DECAY = 0.1


class SkipGramPhase(Phase):
    """Learns the events' embeddings. It keeps its last model."""

    def __init__(self, run: NarrativeRun, corpus: EventCorpus, dist: DistContext) -> None:
        settings = run.settings
        self._run, self._corpus = run, corpus
        self._settings, self._seed = settings.skipgram, settings.seed
        self._features = Features.learn(settings.skipgram.features, corpus.training_events)
        self._bags = self._features.bags(corpus.events)
        self._stories = corpus.numbered(corpus.part("training"))
        self._pairs = _PairSource(self._stories)
        sizes = len(self._features.weights), len(corpus.training_events)
        with seeded(settings.seed, "skipgram"):
            self._network = SkipGram(
                SkipGramShape(*sizes, self._settings.width, self._settings.whole_story)
            )
        self._train_state = TrainState(self._network, dist, _WEIGHT_DECAY)
        self.steps, self.meter = settings.skipgram.steps, Meter(dist)
        self.validate_every = math.ceil(self.steps / settings.logging.validations)
        self.state = {"skipgram": self._train_state}

    def step(self, index: int) -> None:
        settings, name = self._settings, (self._seed, "skipgram", index)
        pairs = self._pairs.draw(settings.batch_size, derive_seed(*name))
        rng_keys = example_keys(settings.batch_size, *name)
        losses = self._network.losses(self._bags, pairs, rng_keys, settings.dropout)
        rate = warmup_stable_decay(settings.learning_rate, index, self.steps)
        self._train_state.update(torch.stack(list(losses.values())).sum(), rate)
        for term, loss in losses.items():
            self.meter.add(f"{term}_loss", loss)

    def sample(self) -> str:
        events = self._corpus.events
        ((first, *_),) = self._corpus.numbered(self._corpus.part("validation")[:1])
        event_table = self._event_table()
        scores = event_table.affinity(torch.tensor([first]))[0] + event_table.counts.log()
        scores[first] = -math.inf
        return format_sample(events[first], events[int(scores.argmax())])

    def save(self) -> None:
        self._run.save_events(self._space())

    @torch.no_grad()
    def _space(self) -> EventSpace:
        worded = self._network(self._bags)
        return EventSpace.of(self._features, self._network, worded, self._corpus)

    def _event_table(self) -> EventTable:
        return EventTable.of(self._network, self._space().vectors, self._stories)

    def evaluate(self, split: Split) -> dict[str, float]:
        """How often the next event is nearer to the expected one than another of its story is."""
        event_table, wins, contests = self._event_table(), 0.0, 0
        for story in map(torch.tensor, self._corpus.numbered(self._corpus.part(split))):
            expected = event_table.split(event_table.expected("mean", story[:-1])).meaning
            nearness = expected @ event_table.parts.meaning[story].T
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
