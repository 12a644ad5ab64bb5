"""What the adversarial phase measures on held-out stories, and the problems that it looks for."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from storyray.data.tokens import UNKNOWN
from storyray.data.word_vectors import WordSpace
from storyray.endings.closeness import closeness, closeness_v1
from storyray.endings.evaluation.text_metrics import distinct, length
from storyray.endings.training.base import TrainContext
from storyray.endings.training.rollout_queue import Samples, gather_endings
from storyray.endings.training.rollout_workers import Experience
from storyray.models.beam_search import beam_search
from storyray.models.policy import Policy
from storyray.training.best_model import Metrics

OWN_REWARD = "own_reward"
"""The weighted sum of the user's rewards. Unlike the discriminator's score, its scale is fixed."""

_COLLAPSED = 0.5  # of the distinct-2 that the phase began with
_FLOOR_SLACK = 0.05  # how far under a floor validation may fall by chance
_NEVER_BLAND = 0.9  # a floor is set higher only because unseen stories get less variety
_SATURATED = 0.95  # paired accuracy
_DECODE_BATCH_SIZE = 256


class Validator:
    """Measures the text of a policy's endings to the validation stories."""

    def __init__(self, ctx: TrainContext, space: WordSpace, metric_version: int) -> None:
        self._ctx, self.space = ctx, space
        self._closeness = closeness_v1 if metric_version == 1 else closeness

    def measure(self, policy: Policy, decoded: Samples | None) -> dict[str, float]:
        """Returns distinct-2, length and closeness. The main rank measures, and shares them.

        Without this rank's `decoded` endings it decodes greedily, which costs far less than beams.
        """
        ctx, values = self._ctx, torch.zeros(4, dtype=torch.float64)
        stories = ctx.splits.validation.stories
        tokens = None if decoded is None else gather_endings(ctx, decoded, len(stories))
        if ctx.dist.is_main:
            rows = self._greedy(policy.without(UNKNOWN)) if tokens is None else tokens.tolist()
            endings = list(map(ctx.tokenizer.decode, rows))
            score = self._closeness(self.space, endings, stories)
            sizes = distinct(endings, 2).value, length(endings).value
            values += values.new_tensor([*sizes, score.value, score.high])
        names = ("distinct_2", "words", "closeness", "closeness_high")
        return dict(zip(names, ctx.dist.all_reduce(values).tolist(), strict=True))

    def _greedy(self, policy: Policy) -> list[list[int]]:
        ctx, corpus, endings = self._ctx, self._ctx.splits.validation.corpus, list[list[int]]()
        limits, guidance = ctx.settings.data, ctx.settings.decoding.guidance
        for contexts, _ in corpus.batches(
            corpus.endings, _DECODE_BATCH_SIZE, limits.max_context_tokens
        ):
            contexts = contexts.to(ctx.dist.device)
            found = beam_search(policy, contexts, 1, limits.ending_length, guidance=guidance)
            endings += found.tokens[:, 0].tolist()
        return endings


class ProblemDetector:
    """Finds each of the `PROBLEMS` of `runs/metrics.py`."""

    def __init__(self, ctx: TrainContext) -> None:
        self._dist, self._settings = ctx.dist, ctx.settings.adversarial
        self._rewards_differed = torch.tensor(False)

    def observe(self, experience: Experience) -> None:
        """Notes whether an update had unequal rewards, within a group or else within the batch."""
        assert experience.rewards is not None
        group = self._settings.group_size
        rows = len(experience.rewards) // group if group > 1 else 1
        rewards, mask = experience.rewards.reshape(rows, -1), experience.mask.reshape(rows, -1)
        self._rewards_differed |= (~rewards.isclose(rewards[:, :1], atol=0) & mask).any()

    def find(self, metrics: Metrics, initial: Metrics) -> dict[str, bool]:
        self._rewards_differed.copy_(self._dist.all_reduce(self._rewards_differed.float()) > 0)
        floors = {"distinct_2": self._settings.min_variety, "words": self._settings.min_length}
        broken = (
            metrics[name] < min(share - _FLOOR_SLACK, _NEVER_BLAND) * initial[name]
            for name, share in floors.items()
        )
        return {
            "bland": self._settings.credit == "beams" and any(broken),
            "collapsed": metrics["distinct_2"] < _COLLAPSED * initial["distinct_2"],
            "drifted": metrics["perplexity"] > self._settings.max_drift * initial["perplexity"],
            "saturated": metrics["discriminator_accuracy"] >= _SATURATED,
            "flat": not self._rewards_differed,
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {"seen": self._rewards_differed}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._rewards_differed.fill_(bool(state.get("seen", True)))  # format 1 did not record it


def own_reward_metrics(ctx: TrainContext, samples: Samples) -> dict[str, float]:
    """Returns the mean of each of the user's rewards and, as `_high`, its 95% upper bound."""
    rewards, metrics = ctx.settings.own_rewards, {}
    scores = {
        f"reward/{name}": torch.cat([torch.zeros(0), *(each.scores[name] for _, each in samples)])
        for name in rewards
    }
    if any(reward.weight for reward in rewards.values()):
        weighted = [reward.weight * scores[f"reward/{name}"] for name, reward in rewards.items()]
        scores[OWN_REWARD] = torch.stack(weighted).sum(0)
    for name, values in scores.items():
        moments = torch.stack([values.double().pow(power).sum() for power in range(3)])
        count, total, squares = ctx.dist.all_reduce(moments).tolist()
        variance = max(squares - total**2 / count, 0) / max(count - 1, 1)
        metrics[name] = total / count
        metrics[f"{name}_high"] = total / count + 1.96 * math.sqrt(variance / count)
    return metrics
