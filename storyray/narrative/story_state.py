"""Stories in the making: the state, the choice of an event and the reward (section 3.3)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.models.randomness import uniforms
from storyray.narrative.event_table import EventTable, weigh

STOP = -1
SHORTEST = 2

# In the distance from an action to an event, against 1 for the meaning.
THEME_WEIGHT, PLACE_WEIGHT = 5, 200
_LAST_PLACE = 1.2  # what an action of 1 asks for; any place past 1 is the end of the story
_NEAR = 0.5  # the cosine below which an event is unexpected, and short of a goal


@dataclass(frozen=True)
class StoryEnvSpec:
    event_table: EventTable
    expected: Tensor  # [E, D]
    summary: bool
    max_events: int
    max_similarity: float
    temperature: float
    choices: int
    stride: float
    """The advance in place that earns the whole reward for order."""
    goal: Tensor  # [E]: how far each event reaches the author's goal, from 0 to 1


def reaching(event_table: EventTable, goal: Tensor) -> Tensor:
    """Scores each event from 0 to 1 by how near its meaning is to `goal` [D]. Most get 0."""
    nearness = event_table.parts.meaning @ event_table.split(goal).meaning
    return ((nearness / nearness[event_table.counts > 0].max() - _NEAR) / (1 - _NEAR)).clamp(0, 1)


def _pace(strides: Tensor) -> Tensor:
    """1 for an advance of one stride. Small steps cost more than their other terms can earn.

    It is nowhere flat, or an agent that had learned to leap to the end would find no way back.
    """
    return torch.minimum(1.5 - strides / 2, torch.maximum(3 * strides, strides / 4) - 2)


class StoryState:
    """Every draw depends on a story's key and length alone, and not on its batch."""

    def __init__(self, env_spec: StoryEnvSpec, rng_keys: Tensor) -> None:
        self._env_spec, self._rng_keys, self._event_table = env_spec, rng_keys, env_spec.event_table
        count, every = len(rng_keys), env_spec.event_table.parts
        self.events = torch.full((count, env_spec.max_events), STOP)
        self.finished = torch.zeros(count, dtype=torch.bool)
        self._length = 0  # of the unfinished stories
        self._last = torch.zeros(count, dtype=torch.long)
        self._likeness = torch.zeros(count, len(every.place))  # of each event to those told
        self._theme = torch.zeros(count, every.theme.shape[1])
        self._furthest, self._reached = torch.zeros(count), torch.zeros(count)

    def opening(self) -> Tensor:
        """For each story, the first event of a corpus story."""
        return self._draw(self._event_table.openings.expand(len(self._rng_keys), -1))

    def observation(self) -> Tensor:
        """[B, S], within -1 and 1."""
        env_spec, vectors = self._env_spec, self._event_table.vectors
        if not env_spec.summary:
            return (vectors[self.events] * (self.events != STOP)[..., None]).flatten(1)
        lengths = (self.events != STOP).sum(1) / env_spec.max_events
        progress = torch.stack([self._furthest, lengths, self._reached], dim=1)
        expected = self._event_table.split(env_spec.expected[self._last])
        # Unit vectors are stretched to fill the range, or the progress would drown them.
        directions = (each * each.shape[1] ** 0.5 / 2.5 for each in (expected.meaning, self._theme))
        seen = [*directions, 2 * expected.place[:, None] - 1, 2 * progress - 1]
        return torch.cat(seen, dim=1).clamp(-1, 1)

    def near(self, actions: Tensor) -> Tensor:
        """The event for each action [B, D]: a point in the events' space, within -1 and 1."""
        wanted, every = self._event_table.split(actions).unit, self._event_table.parts
        place = (wanted.place + 1) / 2 * _LAST_PLACE
        nearness = wanted.meaning @ every.meaning.T + THEME_WEIGHT * wanted.theme @ every.theme.T
        nearness -= PLACE_WEIGHT * (place[:, None] - every.place) ** 2
        return self._choose(
            nearness / self._env_spec.temperature, place > 1, self._env_spec.choices
        )

    def predicted(self) -> Tensor:
        """The next event by SkipGram alone (section 3.2)."""
        ending = self._uniforms(stream=1) < self._event_table.ends[self._last]
        return self._choose(self._event_table.affinity(self._last), ending)

    def rewards(self, actions: Tensor, events: Tensor) -> dict[str, Tensor]:
        """Each term of the reward, before its scale, for `actions` that led to `events` [B]."""
        env_spec, event_table = self._env_spec, self._event_table
        event = event_table.split(event_table.vectors[events])
        expected = event_table.split(env_spec.expected[self._last])
        nearness = (event.meaning * expected.meaning).sum(1)  # 1 - distance² / 2
        for_events = {
            "expected": nearness.clamp(min=0),
            # The draw of an event hides too much of an action for its meaning to be learned.
            "aim": (event_table.split(actions).unit.meaning * expected.meaning).sum(1),
            "unexpected": -(nearness < _NEAR).float(),
            "order": _pace((event.place - self._furthest) / env_spec.stride),
            "theme": (event.theme * self._theme).sum(1),
            "repeat": -self._likeness.gather(1, events.clamp(min=0)[:, None])[:, 0],
            "goal": (env_spec.goal[events] - self._reached).clamp(min=0),
        }
        telling, ending = (events != STOP) & ~self.finished, (events == STOP) & ~self.finished
        terms = {name: term * telling for name, term in for_events.items()}
        skipped = ((1 - self._furthest) / env_spec.stride).clamp(min=1)
        terms["order"] += (_pace(skipped) - 1) * ending
        return terms | {"ending": (2 * event_table.ends[self._last] - 1) * ending}

    def add(self, events: Tensor) -> None:
        """Tells `events` [B]. A story that has finished stays as it is."""
        self.finished = self.finished | (events == STOP)
        if self.finished.all():
            return
        self.events[:, self._length] = events.masked_fill(self.finished, STOP)
        self._last = torch.where(self.finished, self._last, events)
        last = self._event_table.split(self._event_table.vectors[self._last])
        self._likeness = self._likeness.maximum(last.meaning @ self._event_table.parts.meaning.T)
        if not self._length:  # with a running mean, every story would be steered to one theme
            self._theme = last.theme
        self._furthest = self._furthest.maximum(last.place)
        self._reached = self._reached.maximum(self._env_spec.goal[self._last])
        self._length += 1
        self.finished = self.finished | (self._length == self._env_spec.max_events)

    def stories(self) -> list[list[int]]:
        return [[event for event in row if event != STOP] for row in self.events.tolist()]

    def _choose(self, logits: Tensor, ending: Tensor, tied: int = 1) -> Tensor:
        """The `tied` best count alike. A story also ends when every event is too like one told."""
        offered = self._event_table.counts * (self._likeness <= self._env_spec.max_similarity)
        ending = (ending & (self._length >= SHORTEST)) | (offered.sum(1) == 0)
        best = logits.masked_fill(offered == 0, -torch.inf).topk(min(tied, logits.shape[1])).values
        logits = logits.minimum(best.nan_to_num(neginf=torch.inf).amin(1, keepdim=True))
        return self._draw(weigh(logits, offered)).masked_fill(ending, STOP)

    def _draw(self, odds: Tensor) -> Tensor:
        totals = odds.cumsum(1)
        return torch.searchsorted(totals, (1 - self._uniforms(0))[:, None] * totals[:, -1:])[:, 0]

    def _uniforms(self, stream: int) -> Tensor:
        return uniforms(self._rng_keys, torch.tensor(2 * self._length + stream))
