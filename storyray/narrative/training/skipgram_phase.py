"""Phase 1: SkipGram learns the event embeddings."""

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
    def __init__(self, run: NarrativeRun, corpus: EventCorpus, dist: DistContext) -> None:
        settings = run.settings
        self._run, self._corpus = run, corpus
        self._settings, self._seed = settings.skipgram, settings.seed
        self._features = Features.fit(settings.skipgram.features, corpus.training_events)
        self._inputs = self._features.encode(corpus.events)
        self._stories = corpus.encode(corpus.split("training"))
        self._pairs = _PairSampler(self._stories)
        sizes = len(self._features.weights), len(corpus.training_events)
        shape = SkipGramShape(*sizes, self._settings.width, self._settings.whole_story)
        with seeded(settings.seed, "skipgram"):
            self._model = SkipGram(shape)
        self._train_state = TrainState(self._model, dist, _WEIGHT_DECAY)
        self.steps, self.meter = settings.skipgram.steps, Meter(dist)
        self.validate_every = math.ceil(self.steps / settings.logging.validations)
        self.state = {"skipgram": self._train_state}

    def step(self, index: int) -> None:
        settings, name = self._settings, (self._seed, "skipgram", index)
        pairs = self._pairs.sample(settings.batch_size, derive_seed(*name))
        rng_keys = example_keys(settings.batch_size, *name)
        losses = self._model.losses(self._inputs, pairs, rng_keys, settings.dropout)
        rate = warmup_stable_decay(settings.learning_rate, index, self.steps)
        self._train_state.update(torch.stack(list(losses.values())).sum(), rate)
        for term, loss in losses.items():
            self.meter.add(f"{term}_loss", loss)

    def evaluate(self, split: Split) -> dict[str, float]:
        """Measures how often the true next event outranks another event of the same story."""
        table, wins, comparisons = self._event_table(), 0.0, 0
        for story in map(torch.tensor, self._corpus.encode(self._corpus.split(split))):
            expected = table.unpack(table.expected_next(story[:-1])).meaning
            cosines = expected @ table.embeddings.meaning[story].T
            wins += float((cosines.diagonal(1)[:, None] > cosines).sum())
            comparisons += (len(story) - 1) ** 2
        return {"next_event": wins / comparisons}

    def sample(self) -> str:
        events, table = self._corpus.events, self._event_table()
        first = events.index(self._corpus.split("validation")[0][0])
        scores = table.pmi(torch.tensor([first]))[0] + table.counts.log()
        scores[first] = -math.inf
        return format_sample(events[first], events[int(scores.argmax())])

    def save(self) -> None:
        self._run.save_events(self._space())

    @torch.no_grad()
    def _space(self) -> EventSpace:
        return EventSpace.build(
            self._features, self._model, self._model(self._inputs), self._corpus
        )

    def _event_table(self) -> EventTable:
        return EventTable(self._model, self._space().vectors, self._stories)


class _PairSampler:
    def __init__(self, stories: list[list[int]]) -> None:
        sizes = np.array([len(story) for story in stories])
        self._events = torch.from_numpy(np.concatenate(stories))
        self._size = sizes.repeat(sizes)
        self._position = np.concatenate([np.arange(size) for size in sizes])
        self._place = torch.from_numpy(self._position / (self._size - 1)).float()
        self._has_next = np.flatnonzero(self._position < self._size - 1)

    def sample(self, count: int, seed: int) -> Pairs:
        rng = np.random.default_rng(seed)
        first = rng.choice(self._has_next, count)
        size, position = self._size[first], self._position[first]
        other = first - position + (position + rng.integers(1, size)) % size
        events, place = self._events, self._place
        return Pairs(events[first], events[first + 1], events[other], place[first], place[other])
