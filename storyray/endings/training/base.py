"""What the three phases of the ending generator have in common."""

import math
from dataclasses import dataclass

import torch

from storyray.data.corpus import HeldOut, Splits
from storyray.data.tokenizer import Tokenizer
from storyray.endings.model_store import ModelStore
from storyray.endings.settings import EndingSettings
from storyray.models.beam_search import beam_search
from storyray.models.hardware import Hardware
from storyray.models.policy import Policy
from storyray.training.data_parallel import DistContext
from storyray.training.meter import Meter
from storyray.training.phase import Phase, Split
from storyray.training.progress import format_sample

_EVAL_BATCH_SIZE = 64


@dataclass(frozen=True)
class TrainContext:
    """What one rank trains with: settings, data, its device and its metrics."""

    settings: EndingSettings
    splits: Splits
    tokenizer: Tokenizer
    store: ModelStore
    dist: DistContext
    hardware: Hardware
    meter: Meter

    def held_out(self, split: Split) -> HeldOut:
        return self.splits.validation if split == "validation" else self.splits.test


class EndingPhase(Phase):
    """A phase that has a policy, whether or not it trains it."""

    def __init__(self, ctx: TrainContext, policy: Policy, steps: int) -> None:
        self._ctx, self.policy = ctx, policy.to(ctx.dist.device)
        self.steps, self.meter = steps, ctx.meter
        self.validate_every = math.ceil(steps / ctx.settings.logging.validations)

    def sample(self) -> str:
        held_out, limits = self._ctx.splits.validation, self._ctx.settings.data
        context = held_out.corpus.contexts(held_out.corpus.endings[:1], limits.max_context_tokens)
        best = beam_search(self.policy, context.to(self._ctx.dist.device), 1, limits.ending_length)
        ending = self._ctx.tokenizer.decode(best.tokens[0, 0].tolist())
        return format_sample(held_out.stories[0][-2], ending)

    def train_metrics(self, steps: int) -> dict[str, float]:
        """Adds the share of a step in which each role was idle, once there are rollout workers."""
        metrics, resources = self.meter.read(steps), self._ctx.settings.resources
        if "seconds/waiting" not in metrics:
            return metrics
        step, trainers = metrics["seconds/step"], resources.trainers.count
        busy = {  # the workers' seconds are for one trainer's shard
            "samplers": metrics["seconds/sampling"] * trainers / resources.samplers.count,
            "scorers": metrics["seconds/scoring"] * trainers / resources.scorers.count,
            "trainers": step - metrics["seconds/waiting"],
        }
        return metrics | {f"idle/{role}": max(0, 1 - time / step) for role, time in busy.items()}

    @torch.no_grad()
    def perplexity(self, held_out: HeldOut) -> dict[str, float]:
        """Measures perplexity in float32, per token and, so that tokenizers compare, per word."""
        corpus, dist = held_out.corpus, self._ctx.dist
        limit = self._ctx.settings.data.max_context_tokens
        nll = torch.zeros((), dtype=torch.float64, device=dist.device)
        for contexts, endings in corpus.batches(
            dist.shard(corpus.endings), _EVAL_BATCH_SIZE, limit
        ):
            nll -= self.policy(contexts.to(dist.device), endings.to(dist.device)).sum()
        nll = dist.all_reduce(nll)
        return {
            "perplexity": float((nll / held_out.ending_words).exp()),
            "token_perplexity": float((nll / int(corpus.lengths(corpus.endings).sum())).exp()),
        }
