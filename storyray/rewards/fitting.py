"""Fits a learned reward to ratings, by ridge regression within each story."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.models.randomness import derive_seed
from storyray.rewards.learned import DEFAULT_BASE, Features, LearnedReward
from storyray.rewards.ratings import RatedEnding
from storyray.rewards.repetition import REPETITION_FEATURES

log = logging.getLogger(__name__)

MIN_STORIES = 10

_FOLDS = 5
_PENALTIES = (3e2, 1e3, 3e3, 1e4, 3e4, 1e5)
_DEPTHS = (0.53, 0.67)  # shares of the model's layers. Lower ones agree less with ratings
_REPETITION_EMPHASIS = 8  # or the penalty would drown these few features in the hidden states
_LOG_EVERY_STORIES = 100


def fit_reward(
    ratings: Sequence[RatedEnding], base: str = DEFAULT_BASE
) -> tuple[LearnedReward, dict[str, Any]]:
    """Returns the reward, and a report of its agreement with the ratings of held-out stories."""
    from storyray.models.huggingface import loading

    stories = _comparable_stories(ratings)
    depth = loading.load_config(base, loading.CAUSAL).get_text_config().num_hidden_layers
    layers = sorted({max(1, round(depth * share)) for share in _DEPTHS})
    features, inputs = Features(base, layers, Hardware.detect()), []
    for index, (context, endings) in enumerate(stories.items()):
        if index % _LOG_EVERY_STORIES == 0:
            log.info(f"{base} has read {index} of {len(stories)} stories.")
        inputs.append(features(context, list(endings)))
    targets = [torch.tensor(list(endings.values())) for endings in stories.values()]
    head, correlation = fit_head(inputs, targets)
    return LearnedReward(features, head), {
        "stories": len(stories),
        "endings": sum(map(len, targets)),
        "model_labelled": any(rating.model_labelled for rating in ratings),
        "correlation": correlation,
    }


def fit_head(
    inputs: Sequence[Tensor], targets: Sequence[Tensor]
) -> tuple[dict[str, Tensor], float]:
    """Fits each story's ratings [K] from its endings' features [K, F], both less the story's mean.

    Cross-validation over stories chooses the penalty, and gives the correlation that is returned.
    """
    x, y = (torch.cat([part - part.mean(0) for part in each]) for each in (inputs, targets))
    scale = x.std(0).clamp(min=1e-6)
    scale[-REPETITION_FEATURES:] /= _REPETITION_EMPHASIS
    x /= scale
    folds = torch.cat([torch.full([len(t)], n % _FOLDS) for n, t in enumerate(targets)])
    gram, moments = x.T @ x, x.T @ y

    def solve(gram: Tensor, moments: Tensor, penalty: float) -> Tensor:
        factor = torch.linalg.cholesky(gram + penalty * torch.eye(len(gram)))
        return torch.cholesky_solve(moments[:, None], factor)[:, 0]

    predicted = x.new_empty(len(_PENALTIES), len(x))
    for fold in range(_FOLDS):
        held_out = x[folds == fold]
        rest = gram - held_out.T @ held_out, moments - held_out.T @ y[folds == fold]
        for row, penalty in zip(predicted, _PENALTIES, strict=True):
            row[folds == fold] = held_out @ solve(*rest, penalty)
    best = int((predicted - y).square().sum(1).argmin())
    weight = solve(gram, moments, _PENALTIES[best]) / scale
    bias = torch.cat([t - part @ weight for part, t in zip(inputs, targets, strict=True)]).mean()
    return {"weight": weight, "bias": bias}, float(torch.cosine_similarity(predicted[best], y, 0))


def _comparable_stories(ratings: Sequence[RatedEnding]) -> dict[str, dict[str, float]]:
    """Returns the mean rating of each ending, for the contexts that have two endings or more."""
    given: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rating in ratings:
        given[rating.context][rating.ending].append(rating.rating)
    stories = {
        context: {ending: fmean(scores) for ending, scores in sorted(given[context].items())}
        for context in sorted(given, key=derive_seed)
        if len(given[context]) > 1
    }
    if (count := sum(len(set(each.values())) > 1 for each in stories.values())) < MIN_STORIES:
        raise StoryrayError(
            f"A reward learns from endings of one context that were rated differently. It needs "
            f"{MIN_STORIES} such contexts or more, and these ratings have {count}."
        )
    return stories
