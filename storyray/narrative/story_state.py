"""The MDP of building a story, for a batch of stories (Chourdakis and Reiss 2017, section 3.3).

State   `observation`: a summary of the story so far, or its events' embeddings.
Action  `action_to_event`: a point in embedding space, which selects a nearby event or STOP.
Reward  `reward_terms`: the environment sums these, weighted by the `reward.*` settings.
Step    `append`: an episode terminates at STOP or at `story.max_events`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.models.randomness import uniforms
from storyray.narrative.event_table import EventTable, sampling_weights
from storyray.narrative.settings import StorySettings

STOP = -1

_MIN_EVENTS = 2
# An event's vector is [meaning, theme, place], where place is its position in a story from 0 to 1.
_THEME_WEIGHT, _PLACE_WEIGHT = 5, 200  # in an action's distance to an event; meaning's weight is 1
_MAX_PLACE = 1.2  # the place that an action of 1 asks for; any place past 1 means STOP
_NEAR = 0.5  # below this cosine an event is unexpected, and does not reach a goal


@dataclass(frozen=True)
class StoryEnvSpec:
    """The environment's fixed parameters."""

    settings: StorySettings
    table: EventTable
    expected: Tensor  # [E, D]: SkipGram's prediction of the event after each
    stride: float  # the advance in place that earns the whole reward for order
    goal: Tensor  # [E]: how far each event reaches the author's goal, from 0 to 1


def goal_scores(table: EventTable, goal: Tensor) -> Tensor:
    """Scores each event from 0 to 1 by how near its meaning is to `goal` [D]. Most get 0."""
    cosines = table.embeddings.meaning @ table.unpack(goal).meaning
    return ((cosines / cosines[table.counts > 0].max() - _NEAR) / (1 - _NEAR)).clamp(0, 1)


class StoryState:
    """A batch of stories in progress. A story's random draws depend only on its key and length."""

    def __init__(self, spec: StoryEnvSpec, rng_keys: Tensor) -> None:
        self._spec, self._settings, self._table = spec, spec.settings, spec.table
        self._rng_keys, size = rng_keys, len(rng_keys)
        self.events = torch.full((size, spec.settings.max_events), STOP)
        self.finished = torch.zeros(size, dtype=torch.bool)
        self._length = 0  # of the unfinished stories
        self._last = torch.zeros(size, dtype=torch.long)
        # Each event's highest cosine with any event of the story.
        self._similarity = torch.zeros(size, len(spec.table.vectors))
        self._theme = torch.zeros(size, spec.table.embeddings.theme.shape[1])
        self._furthest_place, self._goal_reached = torch.zeros(size), torch.zeros(size)

    def observation(self) -> Tensor:
        """Returns the state [B, S], within -1 and 1."""
        mask = self.events != STOP
        if self._settings.state == "events":
            return (self._table.vectors[self.events] * mask[..., None]).flatten(1)
        lengths = mask.sum(1) / self._settings.max_events
        progress = torch.stack([self._furthest_place, lengths, self._goal_reached], dim=1)
        expected = self._table.unpack(self._spec.expected[self._last])
        # Unit vectors are stretched to fill the range, or the progress would drown them.
        directions = (unit * unit.shape[1] ** 0.5 / 2.5 for unit in (expected.meaning, self._theme))
        features = [*directions, 2 * expected.place[:, None] - 1, 2 * progress - 1]
        return torch.cat(features, dim=1).clamp(-1, 1)

    def action_to_event(self, actions: Tensor) -> Tensor:
        """Samples an event near each of `actions` [B, D], which are within -1 and 1."""
        action, events = self._table.unpack(actions).normalized, self._table.embeddings
        place = (action.place + 1) / 2 * _MAX_PLACE
        scores = action.meaning @ events.meaning.T + _THEME_WEIGHT * action.theme @ events.theme.T
        scores -= _PLACE_WEIGHT * (place[:, None] - events.place) ** 2
        logits = scores / self._settings.temperature
        return self._sample_event(logits, stop=place > 1, top_k=self._settings.choices)

    def reward_terms(self, actions: Tensor, events: Tensor) -> dict[str, Tensor]:
        """Returns each unweighted term of the reward [B], for `actions` that led to `events`."""
        spec, table = self._spec, self._table
        event = table.unpack(table.vectors[events])
        expected = table.unpack(spec.expected[self._last])
        cosine = (event.meaning * expected.meaning).sum(1)  # 1 - distance² / 2
        terms = {
            "expected": cosine.clamp(min=0),
            # The action itself is rewarded too, because the sampled event is a noisy signal.
            "aim": (table.unpack(actions).normalized.meaning * expected.meaning).sum(1),
            "unexpected": -(cosine < _NEAR).float(),
            "order": _order_reward((event.place - self._furthest_place) / spec.stride),
            "theme": (event.theme * self._theme).sum(1),
            "repeat": -self._similarity.gather(1, events.clamp(min=0)[:, None])[:, 0],
            "goal": (spec.goal[events] - self._goal_reached).clamp(min=0),
        }
        continues, stops = (events != STOP) & ~self.finished, (events == STOP) & ~self.finished
        terms = {name: term * continues for name, term in terms.items()}
        strides_skipped = ((1 - self._furthest_place) / spec.stride).clamp(min=1)
        terms["order"] += (_order_reward(strides_skipped) - 1) * stops
        return terms | {"ending": (2 * table.end_probs[self._last] - 1) * stops}

    def append(self, events: Tensor) -> None:
        """Appends `events` [B] to the stories that have not finished."""
        self.finished = self.finished | (events == STOP)
        if self.finished.all():
            return
        self.events[:, self._length] = events.masked_fill(self.finished, STOP)
        self._last = torch.where(self.finished, self._last, events)
        last = self._table.unpack(self._table.vectors[self._last])
        self._similarity = self._similarity.maximum(last.meaning @ self._table.embeddings.meaning.T)
        if not self._length:  # with a running mean, every story would be steered to one theme
            self._theme = last.theme
        self._furthest_place = self._furthest_place.maximum(last.place)
        self._goal_reached = self._goal_reached.maximum(self._spec.goal[self._last])
        self._length += 1
        self.finished = self.finished | (self._length == self._settings.max_events)

    def sample_opening(self) -> Tensor:
        """Samples the first event of a corpus story, for each story."""
        return self._categorical(self._table.opening_counts.expand(len(self._rng_keys), -1))

    def sample_from_skipgram(self) -> Tensor:
        """Samples the next event by SkipGram alone, with no agent (section 3.2)."""
        stop = self._uniforms(stream=1) < self._table.end_probs[self._last]
        return self._sample_event(self._table.pmi(self._last), stop)

    def stories(self) -> list[list[int]]:
        return [[event for event in row if event != STOP] for row in self.events.tolist()]

    def _sample_event(self, logits: Tensor, stop: Tensor, top_k: int = 1) -> Tensor:
        """Samples with the `top_k` logits tied and repeats masked. Stops if no event is left."""
        counts = self._table.counts * (self._similarity <= self._settings.max_similarity)
        stop = (stop & (self._length >= _MIN_EVENTS)) | (counts.sum(1) == 0)
        top = logits.masked_fill(counts == 0, -torch.inf).topk(min(top_k, logits.shape[1])).values
        logits = logits.minimum(top.nan_to_num(neginf=torch.inf).amin(1, keepdim=True))
        return self._categorical(sampling_weights(logits, counts)).masked_fill(stop, STOP)

    def _categorical(self, weights: Tensor) -> Tensor:
        cdf = weights.cumsum(1)
        return torch.searchsorted(cdf, (1 - self._uniforms(0))[:, None] * cdf[:, -1:])[:, 0]

    def _uniforms(self, stream: int) -> Tensor:
        return uniforms(self._rng_keys, torch.tensor(2 * self._length + stream))


def _order_reward(strides: Tensor) -> Tensor:
    """A piecewise linear reward: -2 for no advance, 1 for one stride, and 0 for three.

    It is nowhere flat, or an agent that had learned to leap to the end would find no way back.
    """
    return torch.minimum(1.5 - strides / 2, torch.maximum(3 * strides, strides / 4) - 2)
