"""Stories in the making: the state, the choice of an event and the reward (section 3.3)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.models.narrative.repertoire import Repertoire, weigh
from storyray.models.randomness import uniforms

END = -1
SHORTEST = 2

# In the distance from an action to an event, against 1 for the meaning.
THEME_WEIGHT, PLACE_WEIGHT = 5, 200
_LAST_PLACE = 1.2  # what an action of 1 asks for; any place past 1 is the end of the story
_NEAR = 0.5  # the cosine below which an event is unexpected, and short of a goal


@dataclass(frozen=True)
class Rules:
    repertoire: Repertoire
    expected: Tensor  # [E, D]
    summary: bool
    max_events: int
    max_similarity: float
    temperature: float
    choices: int
    stride: float
    """The advance in place that earns the whole reward for order."""
    goal: Tensor  # [E]: how far each event reaches the author's goal, from 0 to 1


def reaching(repertoire: Repertoire, goal: Tensor) -> Tensor:
    """[E] for `Rules.goal`: 1 for the events nearest in meaning to `goal` [D], 0 for most."""
    nearness = repertoire.parts.meaning @ repertoire.split(goal).meaning
    return ((nearness / nearness[repertoire.counts > 0].max() - _NEAR) / (1 - _NEAR)).clamp(0, 1)


def _pace(strides: Tensor) -> Tensor:
    """1 for an advance of one stride. Small steps cost more than their other terms can earn.

    It is nowhere flat, or an agent that had learned to leap to the end would find no way back.
    """
    return torch.minimum(1.5 - strides / 2, torch.maximum(3 * strides, strides / 4) - 2)


class Drafts:
    """Every draw depends on a story's key and length alone, and not on its batch."""

    def __init__(self, rules: Rules, keys: Tensor) -> None:
        self._rules, self._keys, self._repertoire = rules, keys, rules.repertoire
        count, every = len(keys), rules.repertoire.parts
        self.events = torch.full((count, rules.max_events), END)
        self.finished = torch.zeros(count, dtype=torch.bool)
        self._length = 0  # of the unfinished stories
        self._last = torch.zeros(count, dtype=torch.long)
        self._likeness = torch.zeros(count, len(every.place))  # of each event to those told
        self._theme = torch.zeros(count, every.theme.shape[1])
        self._furthest, self._reached = torch.zeros(count), torch.zeros(count)

    def opening(self) -> Tensor:
        """For each story, the first event of a corpus story."""
        return self._draw(self._repertoire.openings.expand(len(self._keys), -1))

    def state(self) -> Tensor:
        """[B, S], within -1 and 1."""
        rules, vectors = self._rules, self._repertoire.vectors
        if not rules.summary:
            return (vectors[self.events] * (self.events != END)[..., None]).flatten(1)
        lengths = (self.events != END).sum(1) / rules.max_events
        progress = torch.stack([self._furthest, lengths, self._reached], dim=1)
        expected = self._repertoire.split(rules.expected[self._last])
        # Unit vectors are stretched to fill the range, or the progress would drown them.
        directions = (each * each.shape[1] ** 0.5 / 2.5 for each in (expected.meaning, self._theme))
        seen = [*directions, 2 * expected.place[:, None] - 1, 2 * progress - 1]
        return torch.cat(seen, dim=1).clamp(-1, 1)

    def near(self, actions: Tensor) -> Tensor:
        """The event for each action [B, D]: a point in the events' space, within -1 and 1."""
        wanted, every = self._repertoire.split(actions).unit, self._repertoire.parts
        place = (wanted.place + 1) / 2 * _LAST_PLACE
        nearness = wanted.meaning @ every.meaning.T + THEME_WEIGHT * wanted.theme @ every.theme.T
        nearness -= PLACE_WEIGHT * (place[:, None] - every.place) ** 2
        return self._choose(nearness / self._rules.temperature, place > 1, self._rules.choices)

    def predicted(self) -> Tensor:
        """The next event by SkipGram alone (section 3.2)."""
        ending = self._uniforms(stream=1) < self._repertoire.ends[self._last]
        return self._choose(self._repertoire.affinity(self._last), ending)

    def rewards(self, actions: Tensor, events: Tensor) -> dict[str, Tensor]:
        """Each term of the reward, before its scale, for `actions` that led to `events` [B]."""
        rules, repertoire = self._rules, self._repertoire
        event = repertoire.split(repertoire.vectors[events])
        expected = repertoire.split(rules.expected[self._last])
        nearness = (event.meaning * expected.meaning).sum(1)  # 1 - distance² / 2
        for_events = {
            "expected": nearness.clamp(min=0),
            # The draw of an event hides too much of an action for its meaning to be learned.
            "aim": (repertoire.split(actions).unit.meaning * expected.meaning).sum(1),
            "unexpected": -(nearness < _NEAR).float(),
            "order": _pace((event.place - self._furthest) / rules.stride),
            "theme": (event.theme * self._theme).sum(1),
            "repeat": -self._likeness.gather(1, events.clamp(min=0)[:, None])[:, 0],
            "goal": (rules.goal[events] - self._reached).clamp(min=0),
        }
        telling, ending = (events != END) & ~self.finished, (events == END) & ~self.finished
        terms = {name: term * telling for name, term in for_events.items()}
        skipped = ((1 - self._furthest) / rules.stride).clamp(min=1)
        terms["order"] += (_pace(skipped) - 1) * ending
        return terms | {"ending": (2 * repertoire.ends[self._last] - 1) * ending}

    def add(self, events: Tensor) -> None:
        """Tells `events` [B]. A story that has finished stays as it is."""
        self.finished = self.finished | (events == END)
        if self.finished.all():
            return
        self.events[:, self._length] = events.masked_fill(self.finished, END)
        self._last = torch.where(self.finished, self._last, events)
        last = self._repertoire.split(self._repertoire.vectors[self._last])
        self._likeness = self._likeness.maximum(last.meaning @ self._repertoire.parts.meaning.T)
        if not self._length:  # with a running mean, every story would be steered to one theme
            self._theme = last.theme
        self._furthest = self._furthest.maximum(last.place)
        self._reached = self._reached.maximum(self._rules.goal[self._last])
        self._length += 1
        self.finished = self.finished | (self._length == self._rules.max_events)

    def stories(self) -> list[list[int]]:
        return [[event for event in row if event != END] for row in self.events.tolist()]

    def _choose(self, logits: Tensor, ending: Tensor, tied: int = 1) -> Tensor:
        """The `tied` best count alike. A story also ends when every event is too like one told."""
        offered = self._repertoire.counts * (self._likeness <= self._rules.max_similarity)
        ending = (ending & (self._length >= SHORTEST)) | (offered.sum(1) == 0)
        best = logits.masked_fill(offered == 0, -torch.inf).topk(min(tied, logits.shape[1])).values
        logits = logits.minimum(best.nan_to_num(neginf=torch.inf).amin(1, keepdim=True))
        return self._draw(weigh(logits, offered)).masked_fill(ending, END)

    def _draw(self, odds: Tensor) -> Tensor:
        totals = odds.cumsum(1)
        return torch.searchsorted(totals, (1 - self._uniforms(0))[:, None] * totals[:, -1:])[:, 0]

    def _uniforms(self, stream: int) -> Tensor:
        return uniforms(self._keys, torch.tensor(2 * self._length + stream))
