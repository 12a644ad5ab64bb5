import json

import numpy as np
import pytest

from storyray import read_stories
from storyray.data.sample import sample_stories
from storyray.data.sentences import split_text
from storyray.data.word_vectors import WordSpace
from storyray.endings.closeness import closeness, unit_vectors
from tests.degenerate import WRITERS, spoil

STORIES = [story.sentences for story in sample_stories(300, seed=1)]


@pytest.fixture(scope="module")
def space():
    return WordSpace.learn(story.sentences for story in sample_stories(600))


def test_words_that_end_the_same_stories_lie_together(space):
    won, race, cake = unit_vectors(space, ["won", "RACE", "cake"])
    assert won @ race > won @ cake + 0.3


def test_words_that_end_stories_are_known_for_it(space):
    ending, opening = space.finality(["won easily", "signed up"])
    assert ending > 0 > opening


def test_a_text_with_no_known_word_has_no_direction(space):
    assert not unit_vectors(space, ["Qwxz", ""]).any()


def test_the_smallest_corpus_has_a_space():
    assert np.isfinite(WordSpace.learn([["A.", "B."]]).embed(["a b"])).all()


def loses(writer, lead):
    """One more word of the context is too little to count as waste, but it gains nothing."""
    return lead.value <= 0 if writer == "pad with a name" else lead.sign < 0


def mismatched(stories):
    """Sound endings, each of another story."""
    return [story[-1] for story in stories[1:] + stories[:1]]


def test_closeness_is_for_fitting_the_story_and_not_for_mere_variety(space):
    assert closeness(space, [story[-1] for story in STORIES], STORIES).value > 0.3
    assert abs(closeness(space, mismatched(STORIES), STORIES).value) < 0.1


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("right", [0, 0.5, 1], ids=["weak", "middling", "perfect"])
def test_a_degenerate_model_loses_to_a_sound_one_however_weak(space, writer, right):
    cut = int(right * len(STORIES))
    sound = [story[-1] for story in STORIES[:cut]] + mismatched(STORIES)[cut:]
    spoilt = spoil(writer, [story[:-1] for story in STORIES], sound)

    assert loses(writer, closeness(space, spoilt, STORIES) - closeness(space, sound, STORIES))


@pytest.mark.slow
def test_on_real_stories_every_degenerate_model_loses_to_the_mle_models(corpora):
    rated = [json.loads(line) for line in (corpora / "ratings/endings.jsonl").open()]
    stories = [[*split_text(each["context"]), each["endings"]["human"]] for each in rated]
    space = WordSpace.learn(s.sentences for s in read_stories(corpora / "rocstories/train.csv"))

    for model in ("cpu-mle", "pretrained-mle"):
        sound = [each["endings"][model] for each in rated]
        for writer in WRITERS:
            spoilt = spoil(writer, [story[:-1] for story in stories], sound)
            assert loses(
                writer, closeness(space, spoilt, stories) - closeness(space, sound, stories)
            )
