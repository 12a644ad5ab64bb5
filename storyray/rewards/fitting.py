"""Fits a learned reward to ratings, from the differences among each story's endings."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.models.randomness import derive_seed
from storyray.rewards.heads import fit_head
from storyray.rewards.learned import DEFAULT_BASE, Features, LearnedReward
from storyray.rewards.ratings import RatedEnding

log = logging.getLogger(__name__)

MIN_STORIES = 10

_DEPTHS = (0.53, 0.67)  # shares of the model's layers. Lower ones agree less with ratings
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
    head, correlation = fit_head(list(zip(inputs, targets, strict=True)))
    return LearnedReward(features, head), {
        "stories": len(stories),
        "endings": sum(map(len, targets)),
        "model_labelled": any(rating.model_labelled for rating in ratings),
        "correlation": correlation,
    }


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
