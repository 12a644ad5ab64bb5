"""The discriminator's loss and update, and phase 2, which pre-trains it (section 2.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.tokens import split_sentences
from storyray.endings.training.base import EndingPhase, TrainContext
from storyray.endings.training.batches import Batch, random_batch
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

_GENERATED_ENDING, _MISMATCHED_ENDING = 1, 2  # among a context's endings; the human one is 0


def discriminator_loss(logits: Tensor, class_weights: Tensor) -> Tensor:
    """Sums the cross-entropy of `logits` [B, K, 2], in which only ending 0 of the K is human.

    `class_weights` [K] weighs the human, the generated and the mismatched ending.
    """
    labels = torch.full(logits.shape[:2], GENERATED, device=logits.device)
    labels[:, 0] = HUMAN
    return (F.cross_entropy(logits.float().mT, labels, reduction="none") * class_weights).sum()


def paired_wins(logits: Tensor, negative: int) -> Tensor:
    """Counts the contexts whose human ending outscores ending `negative`. A tie counts half.

    Accuracy at a probability of 0.5 would mislead, because the classes are far from balanced.
    """
    log_odds = logits[..., HUMAN].float() - logits[..., GENERATED].float()
    return (1 + (log_odds[:, 0] - log_odds[:, negative]).sign()).sum() / 2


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
        mismatched = self._settings.mismatched
        weights = [0.5, 0.5 * (1 - mismatched), 0.5 * mismatched]
        self._class_weights = torch.tensor(
            weights[: 3 if mismatched else 2], device=ctx.dist.device
        )

    def schedule(self, needed_at: int, *seed: int | str) -> ScheduledBatch:
        """Draws the stories of one update. The samplers will write their generated endings."""
        ctx, size = self._ctx, self._settings.batch_size
        batch = random_batch(ctx.splits.train, size, ctx.dist, ctx.settings, *seed)
        return ScheduledBatch(batch, needed_at)

    def update(self, batch: Batch, generated: Tensor, learning_rate: float) -> None:
        """Takes one optimiser step on a batch of stories and their `generated` endings [B, T]."""
        ctx = self._ctx
        with ctx.meter.timing("discriminator"):
            sentences, endings = self._inputs(batch, generated)
            endings = endings[:, : len(self._class_weights)]
            keys = batch.rng_keys.to(ctx.dist.device)
            with ctx.hardware.autocast():
                logits = self.train_state.forward(sentences, endings, keys)
            loss = discriminator_loss(logits, self._class_weights)
            self.train_state.update(loss / self._settings.batch_size, learning_rate)
        ctx.meter.add("discriminator_loss", loss, len(logits))
        ctx.meter.add("discriminator_accuracy", paired_wins(logits, _GENERATED_ENDING), len(logits))

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> dict[str, float]:
        """Measures paired accuracy against generated endings, and against mismatched ones."""
        meter = Meter(self._ctx.dist)
        negatives = {
            "discriminator_accuracy": _GENERATED_ENDING,
            "mismatch_accuracy": _MISMATCHED_ENDING,
        }
        for name in negatives:
            meter.add(name, 0, 0)  # a rank whose shard is empty still takes part in the sum
        for batch, generated in samples:
            logits = self.network(*self._inputs(batch, generated.endings))
            for name, negative in negatives.items():
                meter.add(name, paired_wins(logits, negative), len(logits))
        return meter.read()

    def _inputs(self, batch: Batch, generated: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the contexts' sentences, and their three kinds of ending as [B, 3, T]."""
        kinds, width = (batch.human_endings, generated, batch.mismatched), generated.shape[1]
        endings = torch.stack([F.pad(kind, (0, width - kind.shape[1])) for kind in kinds], dim=1)
        device = self._ctx.dist.device
        return split_sentences(batch.contexts).to(device), endings.to(device)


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
