"""The discriminator's loss and update, and phase 2, which pre-trains it (section 2.2)."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.corpus import Corpus
from storyray.data.tokens import split_sentences
from storyray.endings.training.base import EndingPhase, TrainContext
from storyray.endings.training.batches import Batch, random_batch
from storyray.endings.training.corruptions import CORRUPTIONS, corrupt, with_name_of
from storyray.endings.training.rollout_queue import (
    RolloutQueue,
    Samples,
    ScheduledBatch,
    WeightPublisher,
)
from storyray.endings.training.rollout_workers import RolloutWorkers
from storyray.models.discriminators.base import GENERATED, HUMAN, Discriminator
from storyray.models.policy import Policy
from storyray.training.meter import Meter
from storyray.training.phase import Split
from storyray.training.train_state import TrainState, warmup_stable_decay

ENDINGS = ("human", "generated", "mismatched", *CORRUPTIONS)
"""The kinds of ending that a context is shown with, in order."""

_ACCURACIES = {
    "discriminator_accuracy": "generated",
    "mismatch_accuracy": "mismatched",
    "copy_accuracy": "copied",
}
_CENTRING = 0.02


def classification_loss(logits: Tensor, weights: Tensor) -> Tensor:
    """Sums the cross-entropy of `logits` [B, K, 2], in which only ending 0 of the K is human.

    `weights` [B, K - 1] share half of a context's loss among its wrong endings.
    """
    labels = torch.full(logits.shape[:2], GENERATED, device=logits.device)
    labels[:, 0] = HUMAN
    losses = F.cross_entropy(logits.float().mT, labels, reduction="none")
    return (losses * F.pad(weights, (1, 0), value=1) / 2).sum()


def pairwise_loss(logits: Tensor, weights: Tensor) -> Tensor:
    """Sums the Bradley-Terry loss of the human ending against each wrong one of its context.

    Ranks alone leave the scores free to drift, so a small term centres each pair on even odds.
    """
    log_odds = _log_odds(logits)
    human, wrong = log_odds[:, :1], log_odds[:, 1:]
    return (weights * (F.softplus(wrong - human) + _CENTRING * (wrong + human) ** 2)).sum()


def paired_wins(logits: Tensor, negative: int) -> Tensor:
    """Counts the contexts whose human ending outscores ending `negative`. A tie counts half.

    Accuracy at a probability of 0.5 would mislead, because the classes are far from balanced.
    """
    log_odds = _log_odds(logits)
    return (1 + (log_odds[:, 0] - log_odds[:, negative]).sign()).sum() / 2


def _log_odds(logits: Tensor) -> Tensor:
    return logits[..., HUMAN].float() - logits[..., GENERATED].float()


class DiscriminatorTrainer:
    """Updates and evaluates the discriminator, in phase 2 and in the adversarial phase."""

    def __init__(self, ctx: TrainContext, network: Discriminator) -> None:
        self._ctx, self._settings, self.network = ctx, ctx.settings.discriminator, network
        self.train_state = TrainState(
            network,
            ctx.dist,
            slow=network.pretrained_parameters(),
            slow_rate=self._settings.encoder_rate,
        )
        mismatched, corrupted = self._settings.mismatched, self._settings.corrupted
        weights = [(1 - corrupted) * (1 - mismatched), (1 - corrupted) * mismatched]
        weights += [corrupted / len(CORRUPTIONS)] * len(CORRUPTIONS)
        self._weights = torch.tensor(np.trim_zeros(weights, "b"), device=ctx.dist.device)

    def schedule(self, needed_at: int, *seed: int | str) -> ScheduledBatch:
        """Draws the stories of one update. The samplers will write their generated endings."""
        ctx, size = self._ctx, self._settings.batch_size
        batch = random_batch(ctx.splits.train, size, ctx.dist, ctx.settings, *seed)
        return ScheduledBatch(batch, needed_at)

    def update(self, batch: Batch, generated: Tensor, learning_rate: float) -> None:
        """Takes one optimiser step on a batch of stories and their `generated` endings [B, T]."""
        ctx = self._ctx
        with ctx.meter.timing("discriminator"):
            sentences, endings = self._inputs(batch, generated, 1 + len(self._weights))
            keys = batch.rng_keys.to(ctx.dist.device)
            with ctx.hardware.autocast():
                logits = self.train_state.forward(sentences, endings, keys)
            weights = self._weights.expand(len(logits), -1)
            if self._settings.loss == "pairwise":
                differs = (endings[:, 1:] != endings[:, :1]).any(2)  # or there is nothing to rank
                loss = pairwise_loss(logits, weights * differs)
            else:
                loss = classification_loss(logits, weights)
            self.train_state.update(loss / self._settings.batch_size, learning_rate)
        ctx.meter.add("discriminator_loss", loss, len(logits))
        ctx.meter.add("discriminator_accuracy", paired_wins(logits, 1), len(logits))

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> dict[str, float]:
        """Measures paired accuracy against generated, mismatched and copied endings."""
        meter = Meter(self._ctx.dist)
        for name in _ACCURACIES:
            meter.add(name, 0, 0)  # a rank whose shard is empty still takes part in the sum
        for batch, generated in samples:
            logits = self.network(*self._inputs(batch, generated.endings, 1 + len(_ACCURACIES)))
            for name, kind in _ACCURACIES.items():
                meter.add(name, paired_wins(logits, ENDINGS.index(kind)), len(logits))
        return meter.read()

    def _inputs(self, batch: Batch, generated: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the contexts' sentences, and the first `count` of `ENDINGS` as [B, count, T]."""
        kinds, width = [batch.human_endings, generated, batch.mismatched], generated.shape[1]
        if count > len(kinds):
            renamed, *corrupted = self._spoiled(batch)
            kinds = [*kinds[:2], renamed if self._settings.corrupted else kinds[2], *corrupted]
        padded = [F.pad(kind, (0, width - kind.shape[1])) for kind in kinds[:count]]
        device = self._ctx.dist.device
        return split_sentences(batch.contexts).to(device), torch.stack(padded, dim=1).to(device)

    def _spoiled(self, batch: Batch) -> tuple[Tensor, ...]:
        """Returns the mismatched endings, and then those of each corruption, each as [B, T].

        A mismatched ending is given the context's name, so that its meaning must give it away.
        """
        stories = self._texts(batch.contexts, batch.human_endings)
        others = self._texts(batch.other_contexts, batch.mismatched)
        rows = [
            [with_name_of(story, other), *corrupt(story, other, random.Random(key))]
            for story, other, key in zip(stories, others, batch.rng_keys.tolist(), strict=True)
        ]
        corpus = Corpus.encode([rows], self._ctx.tokenizer)
        tokens = corpus.targets(np.arange(corpus.story_starts[-1]))
        return torch.unflatten(tokens, 0, (len(rows), -1)).unbind(1)

    def _texts(self, contexts: Tensor, endings: Tensor) -> list[list[str]]:
        decode = self._ctx.tokenizer.decode
        return [
            [*map(decode, filter(any, sentences)), decode(ending)]
            for sentences, ending in zip(
                split_sentences(contexts).tolist(), endings.tolist(), strict=True
            )
        ]


class DiscriminatorPretraining(EndingPhase):
    """Phase 2: the discriminator learns to tell human endings from the frozen MLE model's."""

    def __init__(
        self,
        ctx: TrainContext,
        policy: Policy,
        discriminator: Discriminator,
        workers: RolloutWorkers,
        start: int,
    ) -> None:
        super().__init__(ctx, policy, ctx.settings.discriminator.steps)
        self._trainer = trainer = DiscriminatorTrainer(ctx, discriminator)
        self.state = {"discriminator": trainer.train_state}
        schedule = (trainer.schedule(n, "discriminator", n) for n in range(start, self.steps))
        self._queue = RolloutQueue(ctx, schedule, workers, WeightPublisher(policy, workers), None)

    def step(self, index: int) -> None:
        settings = self._ctx.settings
        # The generator is frozen, so prefetching changes the speed and nothing else.
        batch, generated = self._queue.get(prefetch_to=index + settings.adversarial.max_lag)
        learning_rate = warmup_stable_decay(settings.discriminator.learning_rate, index, self.steps)
        self._trainer.update(batch, generated.endings, learning_rate)

    def evaluate(self, split: Split) -> dict[str, float]:
        return self._trainer.evaluate(self._queue.sample_held_out(self._ctx.held_out(split)))

    def save(self) -> None:
        self._ctx.store.save_discriminator("mle", self._trainer.network)  # the stage before RL
