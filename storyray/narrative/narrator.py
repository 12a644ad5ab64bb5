"""Generates stories from a trained narrative run."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from storyray.errors import StoryrayError
from storyray.models.randomness import example_keys
from storyray.narrative.ddpg.networks import AgentShape, new_agent
from storyray.narrative.event_table import EventTable
from storyray.narrative.run import NarrativeRun
from storyray.narrative.story_state import STOP, StoryEnvSpec, StoryState, goal_scores

METHODS = ("agent", "untrained", "skipgram", "random")

Policy = Callable[[StoryState], Tensor]  # returns each story's next event

_BATCH_SIZE = 256


class Narrator:
    """Generates stories from a run's training events, or from those of one `topic`.

    A story can also continue from `extra_events`, which are a user's or another narrator's.
    """

    def __init__(
        self, run: NarrativeRun, topic: str | None = None, extra_events: Sequence[str] = ()
    ) -> None:
        story, reward = run.settings.story, run.settings.reward
        goal = [] if reward.goal_event is None else [reward.goal_event]
        self.space = space = run.load_events().including([*extra_events, *goal])
        self._run, self._stories = run, run.corpus.on_topic(topic)
        table = EventTable(space.skipgram, space.vectors, run.corpus.encode(self._stories))
        expected = table.expected_next(torch.arange(len(space.vectors)), story.expected)
        scores = goal_scores(table, space.embed(goal).packed[0]) if goal else 0 * table.counts
        stride = reward.stride * table.median_step
        self.env_spec = StoryEnvSpec(story, table, expected, stride, scores)

    def generate(
        self, method: str, count: int, seed: int, start: Sequence[str] = ()
    ) -> list[list[str]]:
        """Returns stories that begin with `start`. The first ones do not depend on `count`."""
        if method == "random":
            keys = example_keys(count, seed, "narrate").tolist()
            return [self._random_story(random.Random(key), start) for key in keys]
        return take_turns([(self, self.policy(method))], count, seed, start, turn=1)

    def policy(self, method: str) -> Policy:
        if method == "skipgram":
            return StoryState.sample_from_skipgram
        if method == "agent":
            actor = self._run.load_actor()
        elif method == "untrained":  # the very actor that training began with
            settings = self._run.settings
            width = StoryState(self.env_spec, torch.arange(1)).observation().shape[1]
            shape = AgentShape(width, self.space.vectors.shape[1], settings.ddpg.hidden)
            actor = new_agent(shape, settings.seed).actor
        else:
            raise StoryrayError(f"There is no method '{method}'. Choose {', '.join(METHODS)}.")
        return lambda state: state.action_to_event(actor(state.observation()))

    def _random_story(self, rng: random.Random, start: Sequence[str]) -> list[str]:
        """The paper's baseline: random events, as many as a random corpus story has."""
        length = max(1, len(rng.choice(self._stories)) - len(start))
        return [*start, *(rng.choice(rng.choice(self._stories)) for _ in range(length))]


Players = Sequence[tuple[Narrator, Policy]]


@torch.no_grad()
def take_turns(
    players: Players, count: int, seed: int, start: Sequence[str], turn: int
) -> list[list[str]]:
    """Generates stories to which each narrator in turn adds `turn` events, until one stops.

    Each narrator must have the others' events among its `extra_events`.
    """
    max_events = min(narrator.env_spec.settings.max_events for narrator, _ in players)
    if len(start) >= max_events:
        raise StoryrayError(
            f"The start has {len(start)} sentences, which leaves no room in a story of at most "
            f"{max_events} (story.max_events)."
        )
    batches = example_keys(count, seed, "narrate").split(_BATCH_SIZE)
    return [story for keys in batches for story in _rollout(players, keys, start, turn, max_events)]


def _rollout(
    players: Players, rng_keys: Tensor, start: Sequence[str], turn: int, max_events: int
) -> list[list[str]]:
    """Generates one batch. Each narrator keeps its own state, since their event ids differ."""
    spaces = [narrator.space for narrator, _ in players]
    states = [StoryState(narrator.env_spec, rng_keys) for narrator, _ in players]
    for position in range(max_events):
        if position < len(start):
            texts: list[str | None] = [start[position]] * len(rng_keys)
        else:
            current = (position - len(start)) // turn % len(players)
            (narrator, policy), state = players[current], states[current]
            events = policy(state) if position else state.sample_opening()
            ids = events.masked_fill(state.finished, STOP).tolist()
            texts = [None if event == STOP else narrator.space.sentences[event] for event in ids]
        if not any(texts):
            break
        for space, state in zip(spaces, states, strict=True):
            state.append(torch.tensor([space.ids[text] if text else STOP for text in texts]))
    return [[spaces[0].sentences[event] for event in story] for story in states[0].stories()]


def pair_up(
    first: NarrativeRun, second: NarrativeRun, topic: str | None, method: str, start: Sequence[str]
) -> Players:
    """Loads two runs as narrators that can follow each other. `topic` limits only the first."""
    narrators = (
        Narrator(first, topic, [*start, *second.corpus.training_events]),
        Narrator(second, None, [*start, *first.corpus.training_events]),
    )
    return [(narrator, narrator.policy(method)) for narrator in narrators]
