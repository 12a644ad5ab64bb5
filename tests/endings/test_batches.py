import numpy as np
import pytest
import torch

from storyray.data.corpus import Corpus
from storyray.data.tokens import END, PAD, START
from storyray.endings.training.batches import BucketedBatchSampler, random_batch
from storyray.systems.recipes import load_settings
from storyray.training.data_parallel import DistContext

SETTINGS = ("mle.batch_size=32", "data.max_ending_tokens=40")
WHOLE = ("generator.shared=true", "mle.every_sentence=true")
ALONE = DistContext(torch.device("cpu"))


@pytest.fixture(scope="module")
def corpus():
    """640 stories of two sentences. Every word of story n is token 10 + n."""
    sizes = np.random.default_rng(0).integers(2, 40, 1280)
    tokens = np.concatenate([[10 + n // 2] * (size - 1) + [END] for n, size in enumerate(sizes)])
    return Corpus(tokens.astype(np.uint16), np.r_[0, sizes.cumsum()], np.arange(0, 1281, 2))


def epoch(corpus, *overrides, number=0):
    epochs = BucketedBatchSampler(
        corpus, 650, load_settings("paper", [*SETTINGS, *overrides]), ALONE
    )
    return [epochs.batch(number * epochs.per_epoch + step) for step in range(epochs.per_epoch)]


def test_an_epoch_has_each_story_once_and_little_padding(corpus):
    first, second = epoch(corpus), epoch(corpus, number=1)

    assert sorted(torch.cat([batch.targets[:, 0] for batch in first]).tolist()) == list(
        range(10, 650)
    )
    assert all(torch.equal(batch.contexts[:, 1], batch.targets[:, 0]) for batch in first)
    assert torch.cat([batch.contexts.flatten() for batch in first]).eq(PAD).float().mean() < 0.1
    assert not torch.equal(first[0].targets[:, 0], second[0].targets[:, 0])


def test_whole_stories_announce_their_ending_and_some_have_nothing_else(corpus):
    batches = epoch(corpus, *WHOLE, "mle.without_context=0.25")

    assert all(((batch.targets == START).sum(1) == 1).all() for batch in batches)
    assert 120 < sum((batch.targets[:, 0] == START).sum() for batch in batches) < 200
    assert torch.cat([batch.targets.flatten() for batch in batches]).eq(PAD).float().mean() < 0.1


def test_a_whole_story_that_is_too_long_loses_whole_sentences(corpus):
    """Cut inside a word, it would open with a token that no sentence may open with."""
    firsts = corpus.lengths(corpus.endings - 1)

    for batch in epoch(corpus, *WHOLE, "data.max_context_tokens=20"):
        expected = firsts[batch.targets.amax(1) - 10]
        assert (batch.targets == START).nonzero()[:, 1].tolist() == list(
            expected * (expected <= 20)
        )


def test_mismatched_endings_come_from_other_stories(corpus):
    batch = random_batch(corpus, 640, ALONE, load_settings("paper", SETTINGS), "any")

    assert torch.equal(batch.contexts[:, 1], batch.human_endings[:, 0])
    assert (batch.mismatched[:, 0] != batch.human_endings[:, 0]).all()
