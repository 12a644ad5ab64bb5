import json
import random
import unicodedata
from collections import Counter

import pytest

from storyray import StoryrayError
from storyray.data.splitting import SPLITS, split_by_context
from storyray.systems.opening import open_for_training
from storyray.systems.recipes import load_settings
from storyray.systems.runs import RUNS
from tests.local import TINY


def split(stories, held_out=5):
    return [SPLITS[part] for part in split_by_context(stories, held_out, "stories.csv")]


def context(number):
    return [f"Zoë found {number} fine shells.", "She ran home, quickly."]


def endings(number, count):
    return [[*context(number), f"It ended in way {way}."] for way in range(count)]


@pytest.mark.parametrize(
    "respell",
    [
        lambda story: story,
        lambda story: [text.upper() for text in story],
        lambda story: [f"“{text.replace(',', ' —').replace('.', '…')}”" for text in story],
        lambda story: [f"_{text.replace(' ', '').replace('.', ' !')}_" for text in story],
        lambda story: [unicodedata.normalize("NFD", text).replace("fi", "ﬁ") for text in story],
        lambda story: [" ".join(story)],
        lambda story: [*story, "That was one ending.", "The story went on from it."],
    ],
    ids=["same", "case", "punctuation", "spacing", "unicode", "one sentence", "continued"],
)
def test_a_context_stays_on_one_side_however_it_is_written(respell):
    stories = [[*context(n), "She slept."] for n in range(100)]
    stories += [[*respell(context(n)), "She woke."] for n in range(100)]

    sides = [part.removeprefix("spare ") for part in split(stories)]

    assert sides[:100] == sides[100:]
    assert Counter(sides) == {"training": 180, "validation": 10, "test": 10}


@pytest.mark.parametrize("first", ["猫", "ক", "😀"])
def test_contexts_in_other_scripts_are_told_apart(first):
    stories = [[chr(ord(first) + n) + "!", "Yes."] for n in range(20)]

    assert Counter(split(stories)) == {"training": 12, "validation": 4, "test": 4}


def test_one_story_of_each_context_is_scored_whatever_the_order_of_the_rows():
    stories = [story for n in range(200) for story in endings(n, 3)]

    def scored(rows):
        return sorted(s for s, part in zip(rows, split(rows, 7), strict=True) if part == "test")

    assert len(scored(stories)) == len({story[0] for story in scored(stories)}) == 7
    assert scored(random.Random(0).sample(stories, len(stories))) == scored(stories)


def test_a_context_with_very_many_endings_is_trained_on():
    stories = [story for n in range(100) for story in endings(n, 1)]
    held_out = split(stories).index("test")

    parts = Counter(split(stories + endings(held_out, 500)))

    assert parts == {"training": 590, "validation": 5, "test": 5}


def test_many_endings_to_too_few_contexts_are_refused():
    with pytest.raises(StoryrayError, match="its 1000 stories have only 2 different contexts"):
        split(endings(0, 500) + endings(1, 500))


@pytest.fixture
def data(tmp_path):
    lines = (json.dumps(story) + "\n" for n in range(40) for story in endings(n, 3))
    (tmp_path / "stories.jsonl").write_text("".join(lines))
    return tmp_path / "stories.jsonl"


def test_a_run_keeps_every_held_out_story_and_scores_one_for_each_context(data, tmp_path):
    run = RUNS["endings"].at(tmp_path / "run")

    with open_for_training(
        run, load_settings("smoke", [*TINY, "data.held_out=2"]), data, None
    ) as splits:
        trained = run.tokenizer.decode(splits.train.tokens.tolist())

    kept = (run.path / "data" / "test.jsonl").read_text().splitlines()
    assert (len(splits.train), len(kept), len(run.held_out("test"))) == (108, 6, 2)
    assert splits.test.stories == run.held_out("test")
    assert not any(story[0] in trained for story in splits.test.stories + splits.validation.stories)


def test_the_narrative_agent_learns_no_other_telling_of_a_held_out_story(data, tmp_path):
    run = RUNS["narrative"].at(tmp_path / "run")

    with open_for_training(
        run, load_settings("narrative", ["data.held_out=2"]), data, None
    ) as corpus:
        held_out = {story[0] for story in corpus.split("test") + corpus.split("validation")}

    assert len(held_out) == 4
    assert held_out.isdisjoint(run.corpus.training_events)
