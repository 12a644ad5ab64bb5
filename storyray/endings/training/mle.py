"""Phase 1: the generator learns from human text by maximum likelihood (equation 1)."""

import math

from storyray.data.tokens import START
from storyray.endings.training.base import EndingPhase, TrainContext
from storyray.endings.training.batches import BucketedBatchSampler
from storyray.models.policy import Policy
from storyray.training.phase import Split
from storyray.training.train_state import TrainState, warmup_stable_decay


class MlePretraining(EndingPhase):
    """Teacher forcing on the training stories."""

    def __init__(self, ctx: TrainContext, policy: Policy) -> None:
        mle, vocabulary = ctx.settings.mle, len(policy.banned)
        self._batches = BucketedBatchSampler(ctx.splits.train, vocabulary, ctx.settings, ctx.dist)
        steps = min(mle.steps, math.ceil(mle.max_epochs * self._batches.per_epoch))
        super().__init__(ctx, policy, steps)
        self._train_state = TrainState(policy, ctx.dist, mle.weight_decay)
        self.state = {"generator": self._train_state}

    def step(self, index: int) -> None:
        ctx, batch = self._ctx, self._batches.batch(index)
        contexts, targets, keys = (
            part.to(ctx.dist.device) for part in (batch.contexts, batch.targets, batch.rng_keys)
        )
        vocab = batch.sampled_vocab and batch.sampled_vocab.to(ctx.dist.device)
        with ctx.hardware.autocast():
            log_probs = self._train_state.forward(
                contexts, targets, rng_keys=keys, sampled_vocab=vocab
            )
        nll = -log_probs.sum()
        learning_rate = warmup_stable_decay(ctx.settings.mle.learning_rate, index, self.steps)
        norm = self._train_state.update(nll / self._batches.tokens_in_batch, learning_rate)
        self.meter.add("gradient_norm", norm)
        self.meter.add("loss", nll, (batch.targets > START).sum())
        self.meter.add("learning_rate", learning_rate)

    def evaluate(self, split: Split) -> dict[str, float]:
        return self.perplexity(self._ctx.held_out(split))

    def save(self) -> None:
        self._ctx.store.save_policy("mle", self.policy)
