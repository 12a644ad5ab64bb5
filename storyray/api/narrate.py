"""`storyray narrate`. It starts no Ray and unpickles nothing."""

from collections.abc import Sequence

from storyray.data.sentences import sentences_of
from storyray.endings.inference import EndingModel
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.narrative.narrator import Narrator, pair_up, take_turns
from storyray.narrative.run import NarrativeRun
from storyray.storage import StoragePath

_MAX_STORIES = 100_000


def narrate(
    run: str | StoragePath,
    count: int = 1,
    *,
    seed: int = 0,
    method: str = "agent",
    start: str | Sequence[str] | None = None,
    topic: str | None = None,
    partner: str | StoragePath | None = None,
    turn: int = 2,
    ending: str | StoragePath | None = None,
) -> list[list[str]]:
    """Generates `count` stories, each a list of events.

    Each begins with `start`, which may be any text. With a `topic`, only that topic's events are
    used. A `partner` is a second narrative run, and the two take turns to add `turn` events each.
    `ending` is a run of the ending generator, which then writes each story's last sentence.
    """
    if not 1 <= count <= _MAX_STORIES or turn < 1:
        raise StoryrayError(f"Ask for 1 to {_MAX_STORIES} stories, and turns of 1 event or more.")
    first, opening = NarrativeRun.open(run), [] if start is None else sentences_of(start, "--start")
    model = None if ending is None else EndingModel(EndingRun.open(ending), None)
    if partner is None:
        stories = Narrator(first, topic, opening).generate(method, count, seed, opening)
    elif method == "random":
        raise StoryrayError("Random events take no turns. Leave out --with, or choose a method.")
    else:
        players = pair_up(first, NarrativeRun.open(partner), topic, method, opening)
        stories = take_turns(players, count, seed, opening, turn)
    if model is None:
        return stories
    contexts = [story[: max(len(story) - 1, len(opening), 1)] for story in stories]
    return [[*context, last] for context, last in zip(contexts, model.write(contexts), strict=True)]
