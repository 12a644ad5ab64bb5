"""Fits a learned reward's head: ridge regression, averaged with a small network if that helps.

A linear head pays for a phrase wherever it stands, and a policy soon finds those phrases. A hidden
layer can learn where they fit, but only from thousands of ratings.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from storyray.models.hardware import Hardware
from storyray.models.randomness import seeded
from storyray.rewards.learned import predict
from storyray.rewards.repetition import REPETITION_FEATURES

Head = dict[str, Tensor]
Story = tuple[Tensor, Tensor]
"""The features [K, F] and the ratings [K] of one story's endings."""

_HELD_OUT_EVERY = 5
_PENALTIES = (3e2, 1e3, 3e3, 1e4, 3e4, 1e5)
_REPETITION_EMPHASIS = 6  # or these few features would drown among the hidden states
_HIDDEN, _EPOCHS, _BATCH_SIZE, _PEAK_RATE = 256, 10, 32, 1e-3
_INPUT_DROPOUT, _HIDDEN_DROPOUT = 0.6, 0.3
_CENTRED_SHARE = 0.5  # of a story's mean error. The rest tells the network which stories are hard
_NETWORK_SHARE = 0.6


def fit_head(stories: Sequence[Story]) -> tuple[Head, float]:
    """Returns the head, and its correlation with the ratings within held-out stories.

    Those stories choose the penalty and whether to have a network. Then it is fitted to them too.
    """
    held_out = stories[::_HELD_OUT_EVERY]
    rest = [story for index, story in enumerate(stories) if index % _HELD_OUT_EVERY]
    linear = dict(zip(_PENALTIES, _ridge(rest, _PENALTIES), strict=True))
    penalty = max(linear, key=lambda each: agreement(linear[each], held_out))
    alone = agreement(linear[penalty], held_out)
    mixed = agreement(_mix(linear[penalty], _network(rest)), held_out)
    (head,) = _ridge(stories, [penalty])
    return (_mix(head, _network(stories)), mixed) if mixed > alone else (head, alone)


def agreement(head: Head, stories: Sequence[Story]) -> float:
    """Returns the correlation of scores with ratings, after taking off each story's means."""
    scores = _centred([predict(head, features) for features, _ in stories])
    return float(torch.cosine_similarity(scores, _centred([y for _, y in stories]), dim=0))


def _ridge(stories: Sequence[Story], penalties: Sequence[float]) -> list[Head]:
    features, ratings = zip(*stories, strict=True)
    x, y = _centred(features), _centred(ratings)
    scale = _scale(x)
    x /= scale
    gram, moments, heads = x.T @ x, x.T @ y, []
    mean_features, mean_rating = torch.cat(features).mean(0), torch.cat(ratings).mean()
    for penalty in penalties:
        weight = torch.linalg.solve(gram + penalty * torch.eye(len(gram)), moments) / scale
        heads.append({"weight": weight, "bias": mean_rating - mean_features @ weight})
    return heads


def _network(stories: Sequence[Story]) -> Head:
    every, ratings = (torch.cat(part) for part in zip(*stories, strict=True))
    mean, scale, spread = every.mean(0), _scale(every), ratings.std().clamp(min=1e-6)
    targets = (ratings - ratings.mean()) / spread
    rows = torch.arange(1, 1 + len(every)).split([len(y) for _, y in stories])
    steps = _EPOCHS * -(-len(stories) // _BATCH_SIZE)
    with seeded(0, "reward"):
        hidden, output = nn.Linear(len(mean), _HIDDEN), nn.Linear(_HIDDEN, 1)
        network = nn.Sequential(hidden, nn.GELU(), nn.Dropout(_HIDDEN_DROPOUT), output)
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=1.0, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, steps, pct_start=0.15)
        epochs = (torch.randperm(len(stories)).split(_BATCH_SIZE) for _ in range(_EPOCHS))
        for batch in (batch for epoch in epochs for batch in epoch):
            table = pad_sequence([rows[story] for story in batch], batch_first=True) - 1
            present = table >= 0
            # A story's endings lose the same features, so that their differences are not noise.
            kept = nn.functional.dropout(torch.ones(len(batch), 1, len(mean)), _INPUT_DROPOUT)
            with Hardware.detect("cpu").autocast():
                scores = network((every[table] - mean) * (kept / scale))[..., 0]
            errors = (scores.float() - targets[table]) * present
            shared = errors.sum(1, keepdim=True) / present.sum(1, keepdim=True)
            optimizer.zero_grad()
            torch.autograd.backward((errors - _CENTRED_SHARE * shared)[present].square().mean())
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return {
            "hidden": hidden.weight / scale,
            "hidden_bias": hidden.bias - hidden.weight @ (mean / scale),
            "output": output.weight[0] * spread,
            "bias": output.bias[0] * spread + ratings.mean(),
        }


def _mix(linear: Head, network: Head) -> Head:
    return network | {
        "output": _NETWORK_SHARE * network["output"],
        "weight": (1 - _NETWORK_SHARE) * linear["weight"],
        "bias": torch.lerp(linear["bias"], network["bias"], _NETWORK_SHARE),
    }


def _scale(features: Tensor) -> Tensor:
    scale = features.std(0)
    scale = scale.masked_fill(scale < 1e-6, 1)  # a constant feature tells nothing
    scale[-REPETITION_FEATURES:] /= _REPETITION_EMPHASIS
    return scale


def _centred(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part - part.mean(0) for part in parts])
