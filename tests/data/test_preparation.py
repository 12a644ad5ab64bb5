import json
import tracemalloc

import numpy as np
import pytest

from storyray.config.data import DataSettings, TokenizerSettings
from storyray.data.corpus import Corpus, encode_contexts
from storyray.data.preparation import load_stories
from storyray.data.sample import sample_stories
from storyray.data.tokenizer import Tokenizer
from storyray.data.tokens import END, PAD, START
from storyray.errors import StoryrayError

STORIES = [list(story.sentences) for story in sample_stories(100)]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(STORIES, TokenizerSettings(size=600))


def prepare(path, stories, tokenizer):
    as_json = path.suffix == ".jsonl"
    path.write_text("".join((json.dumps(s) if as_json else " ".join(s)) + "\n" for s in stories))
    with load_stories(path, DataSettings(held_out=5)) as loaded:
        return loaded.fingerprint, loaded.encode(tokenizer)


def test_the_fingerprint_follows_the_stories_and_not_the_file(tmp_path, tokenizer):
    first, _ = prepare(tmp_path / "a.jsonl", STORIES, tokenizer)

    assert prepare(tmp_path / "a.txt", STORIES, tokenizer)[0] == first
    assert (
        prepare(tmp_path / "a.jsonl", [*STORIES[:-1], ["An edit.", "Yes."]], tokenizer)[0] != first
    )


def test_no_copy_of_a_held_out_story_is_trained_on(tmp_path, tokenizer):
    _, splits = prepare(tmp_path / "a.jsonl", STORIES + STORIES[::-1], tokenizer)

    assert (len(splits.train), len(splits.validation.stories), len(splits.test.stories)) == (
        180,
        5,
        5,
    )
    trained = tokenizer.decode(splits.train.tokens.tolist())
    assert sum(" ".join(story) in trained for story in STORIES) == 90
    assert not any(story in splits.test.stories for story in splits.validation.stories)


def test_too_few_stories_and_cloze_items_are_refused(tmp_path, tokenizer):
    with pytest.raises(StoryrayError, match="10 stories have only 2 different contexts"):
        prepare(tmp_path / "a.jsonl", STORIES[:2] * 5, tokenizer)
    item = {"sentence1": "A.", "sentence_quiz1": "B.", "sentence_quiz2": "C."}
    with pytest.raises(StoryrayError, match="line 1: this is a Story Cloze item"):
        prepare(tmp_path / "a.jsonl", [item], tokenizer)


def test_training_and_generation_see_a_context_alike(tokenizer):
    stories = [STORIES[0], STORIES[1][:2]]
    corpus = Corpus.encode([stories], tokenizer)

    contexts = corpus.contexts(corpus.endings, limit=999)

    assert contexts.equal(encode_contexts([story[:-1] for story in stories], tokenizer, 999))
    assert [tokenizer.decode(row) for row in contexts.tolist()] == [
        " ".join(s[:-1]) for s in stories
    ]
    assert contexts[1][contexts[1] != PAD][[0, -1]].tolist() == [START, END]
    assert corpus.contexts(corpus.endings, limit=5)[0].tolist() == [START, *contexts[0, -5:]]
    assert np.array_equal(corpus.targets(corpus.endings, 2), corpus.targets(corpus.endings)[:, :2])


@pytest.mark.slow
def test_ten_times_the_corpus_adds_little_more_than_its_tokens(tmp_path, tokenizer):
    def peak(count):
        path = tmp_path / f"{count}.jsonl"
        path.write_text("".join(json.dumps(s.sentences) + "\n" for s in sample_stories(count)))
        tracemalloc.start()
        with load_stories(path, DataSettings(held_out=10)) as loaded:
            loaded.encode(tokenizer)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(10)  # the first call imports libraries
    assert peak(25_000) < 2 * peak(2500)
