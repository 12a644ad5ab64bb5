import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from storyray.data.corpus import Corpus
from storyray.data.sample import sample_stories
from storyray.data.tokenizer import Tokenizer
from storyray.data.tokens import END, PAD, UNKNOWN, split_sentences
from storyray.endings.training.batches import story_batch
from storyray.endings.training.discriminator import paired_wins
from storyray.endings.training.initialization import new_discriminator, new_policy
from storyray.models.discriminators.base import human_probability
from storyray.systems.recipes import load_settings
from tests import toy
from tests.local import TINY, column, train_locally


@pytest.mark.parametrize("kind", ["subwords", "words"])
def test_a_text_scores_the_same_whether_generated_or_read_from_the_corpus(device, kind):
    """An untrained generator writes rare words, odd case and endings cut at the limit."""
    settings = load_settings("smoke", [f"tokenizer.kind={kind}", "data.max_ending_tokens=6"])
    stories = [story.sentences for story in sample_stories(400)]
    tokenizer = Tokenizer.train(stories, settings.tokenizer)
    policy = new_policy(settings, tokenizer)
    policy.generator.output_bias.data[[END, UNKNOWN]] = 5
    network, setup = (
        new_discriminator(settings, policy, tokenizer, None).to(device),
        toy.hardware(device),
    )
    rng_keys, rows = torch.arange(400), np.arange(400)
    contexts = story_batch(Corpus.encode([stories], tokenizer), rows, rng_keys, settings).contexts

    branches, rewards = toy.sample_and_score(
        policy, network, contexts, rng_keys, 1, setup, length=6
    )

    endings = branches.endings.cpu()
    texts = [tokenizer.decode(ending) for ending in endings.tolist()]
    # A cut ending is, to a person, the start of a longer one.
    retold = [
        [*story[:-1], text if END in ending else f"{text} and so on"]
        for story, text, ending in zip(stories, texts, endings, strict=True)
    ]
    batch = story_batch(Corpus.encode([retold], tokenizer), rows, rng_keys, settings)
    scores = human_probability(
        network(split_sentences(contexts).to(device), batch.human_endings[:, None].to(device))
    )
    final = rewards.gather(1, (endings != PAD).sum(1, keepdim=True).to(device) - 1)
    # Random bytes are often no text at all, and a doubled space does not survive printing.
    raw = [tokenizer.backend.decode(ending[ending > END].tolist()) for ending in endings]
    legible = [n for n, text in enumerate(raw) if not re.search("\ufffd|  | $", text)]
    assert len(legible) > 100
    assert (kind == "words") == any("<unk>" in text for text in texts)
    assert_close(scores[legible], final[legible], atol=1e-4, rtol=0)


def test_pretraining_learns_to_spot_a_poor_generator(tmp_path):
    run = train_locally(
        tmp_path,
        *TINY,
        "discriminator.steps=40",
        "discriminator.learning_rate=0.01",
        "adversarial.steps=1",
    )
    assert column(run, "discriminator", "validation/discriminator_accuracy")[-1] > 0.75


def test_accuracy_is_paired_so_that_unbalanced_classes_cannot_hide_a_won_game(tmp_path, caplog):
    """Nearly all of the negatives' weight is on endings that this tiny network cannot tell."""
    strong = "discriminator={steps: 40, batch_size: 32, learning_rate: 0.02, mismatched: 0.85}"
    run = train_locally(tmp_path, *TINY, "mle.steps=1", strong)

    assert run.results["discriminator"]["discriminator_accuracy"] >= 0.95
    assert "The discriminator saturated" in caplog.text


def test_paired_accuracy_needs_no_threshold_and_a_tie_counts_half():
    human = torch.tensor([[5.0, 4, 6], [-3, -4, -3]])  # log-odds: human, generated, mismatched
    logits = torch.stack([torch.zeros_like(human), human], dim=2)

    assert [float(paired_wins(logits, negative)) for negative in (1, 2)] == [2, 0.5]
