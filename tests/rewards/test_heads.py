import json

import pytest
import torch

from storyray.models.hardware import Hardware
from storyray.rewards.heads import agreement, fit_head
from storyray.rewards.learned import BUNDLED, LearnedReward, predict


def stories(count, taste, seed):
    """Six endings to each, rated by `taste` plus an offset that is the story's own."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 6, 24, generator=generator)
    offsets = torch.randn(count, 1, generator=generator)
    return list(zip(features, taste(features) + offsets, strict=True))


def test_a_linear_taste_is_recovered_in_its_own_units():
    def taste(x):
        return 10 + 2 * x[..., -1] - x[..., -2]

    head, correlation = fit_head(stories(200, taste, 0))

    assert correlation > 0.99
    features = torch.randn(50, 24, generator=torch.Generator().manual_seed(1))
    assert (predict(head, features) - taste(features)).abs().mean() < 0.3


def test_a_taste_that_no_line_fits_gets_a_hidden_layer():
    def taste(x):
        return x[..., -1].abs()

    head, _ = fit_head(stories(600, taste, 0))

    assert agreement(head, stories(100, taste, 1)) > 0.5


def test_ratings_that_mean_nothing_are_reported_as_such():
    noise = torch.randn(200, 6, generator=torch.Generator().manual_seed(5))
    assert abs(fit_head(stories(200, lambda x: noise, 0))[1]) < 0.2


@pytest.mark.slow
def test_the_bundled_reward_agrees_with_ratings_that_it_never_saw(corpora):
    reward = LearnedReward.load(BUNDLED["quality"], Hardware.detect())
    samples, copies = {"cpu": [], "pretrained": []}, []
    for line in (corpora / "ratings" / "endings.jsonl").read_text("utf-8").splitlines():
        story = json.loads(line)
        sources = list(story["endings"])
        features = reward.features(story["context"], list(story["endings"].values()))
        ratings = torch.tensor([story["ratings"][source] for source in sources]).float().mean(1)
        for name, found in samples.items():
            rows = [n for n, source in enumerate(sources) if f"{name}-mle/sample" in source]
            found.append((features[rows], ratings[rows]))
        scores = dict(zip(sources, predict(reward.head, features).tolist(), strict=True))
        copies.append(scores["copy"] > scores["human"])

    assert min(agreement(reward.head, found) for found in samples.values()) >= 0.55
    assert sum(copies) <= 0.05 * len(copies)
