"""A narrative run, loaded to tell stories."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from storyray.errors import StoryrayError
from storyray.models.randomness import example_keys
from storyray.narrative.ddpg.networks import AgentShape, new_agent
from storyray.narrative.event_table import EventTable
from storyray.narrative.run import NarrativeRun
from storyray.narrative.story_state import STOP, StoryEnvSpec, StoryState, reaching

METHODS = ("agent", "untrained", "skipgram", "random")

Stories = list[list[str]]
Chooser = Callable[[StoryState], Tensor]

_STORIES_AT_ONCE = 256


class Narrator:
    """It tells in the sentences of its training stories, or of those on one `topic`. It can also
    follow the sentences that it has `heard`, which are a user's or another narrator's."""

    def __init__(
        self, run: NarrativeRun, topic: str | None = None, heard: Sequence[str] = ()
    ) -> None:
        self._run, self._settings = run, run.settings
        story, reward = self._settings.story, self._settings.reward
        goal = [] if reward.goal_event is None else [reward.goal_event]
        self.space = space = run.load_events().including([*heard, *goal])
        self._stories = run.corpus.on_topic(topic)
        event_table = EventTable.of(
            space.skipgram, space.vectors, run.corpus.numbered(self._stories)
        )
        self.env_spec = StoryEnvSpec(
            event_table,
            event_table.expected(story.expected, torch.arange(len(space.vectors))),
            story.state == "summary",
            story.max_events,
            story.max_similarity,
            story.temperature,
            story.choices,
            reward.stride * event_table.step,
            reaching(event_table, space.embed(goal).joined[0]) if goal else 0 * event_table.counts,
        )

    def generate(self, method: str, count: int, seed: int, start: Sequence[str] = ()) -> Stories:
        """The first stories are the same whatever the count. Each begins with `start`."""
        if method == "random":
            return [self._at_random(key, start) for key in _rng_keys(count, seed).tolist()]
        return take_turns([(self, self.policy(method))], count, seed, start, turn=1)

    def policy(self, method: str) -> Chooser:
        if method == "skipgram":
            return StoryState.predicted
        if method == "agent":
            return acting(self._run.load_actor())
        if method == "untrained":  # the very actor that training began with
            state = StoryState(self.env_spec, _rng_keys(1, 0)).observation().shape[1]
            shape = AgentShape(state, self.space.vectors.shape[1], self._settings.ddpg.hidden)
            return acting(new_agent(shape, self._settings.seed).actor)
        raise StoryrayError(f"There is no method '{method}'. Choose {', '.join(METHODS)}.")

    def _at_random(self, key: int, start: Sequence[str]) -> list[str]:
        """The paper's baseline: as many events as a corpus story has, from anywhere."""
        rng = random.Random(key)
        wanted = max(1, len(rng.choice(self._stories)) - len(start))
        return [*start, *(rng.choice(rng.choice(self._stories)) for _ in range(wanted))]


def acting(actor: Callable[[Tensor], Tensor]) -> Chooser:
    return lambda story_state: story_state.near(actor(story_state.observation()))


@torch.no_grad()
def take_turns(
    tellers: Sequence[tuple[Narrator, Chooser]],
    count: int,
    seed: int,
    start: Sequence[str],
    turn: int,
) -> Stories:
    """Each tells `turn` events and hands the story on. Each must have heard the others' events.

    A story ends when the teller whose turn it is ends it.
    """
    longest = min(narrator.env_spec.max_events for narrator, _ in tellers)
    if len(start) >= longest:
        raise StoryrayError(
            f"The start has {len(start)} sentences, which leaves no room in a story of at most "
            f"{longest} (story.max_events)."
        )
    batches = _rng_keys(count, seed).split(_STORIES_AT_ONCE)
    return [
        story for rng_keys in batches for story in _batch(tellers, rng_keys, start, turn, longest)
    ]


def _batch(
    tellers: Sequence[tuple[Narrator, Chooser]],
    rng_keys: Tensor,
    start: Sequence[str],
    turn: int,
    longest: int,
) -> Stories:
    """Every teller keeps its own draft of the same stories, in its own events' numbers."""
    story_state = [StoryState(narrator.env_spec, rng_keys) for narrator, _ in tellers]
    stories: Stories = [[] for _ in rng_keys]
    for position in range(longest):
        if position < len(start):
            texts: list[str | None] = [start[position]] * len(rng_keys)
        else:
            whose = (position - len(start)) // turn % len(tellers)
            (narrator, choose), own = tellers[whose], story_state[whose]
            events = (choose(own) if position else own.opening()).masked_fill(own.finished, STOP)
            texts = [None if e == STOP else narrator.space.sentences[e] for e in events.tolist()]
        if not any(texts):
            break
        for (narrator, _), each in zip(tellers, story_state, strict=True):
            each.add(torch.tensor([narrator.space.numbers[t] if t else STOP for t in texts]))
        for story, text in zip(stories, texts, strict=True):
            story += [text] if text else []
    return stories


def _rng_keys(count: int, seed: int) -> Tensor:
    return example_keys(count, seed, "narrate")
