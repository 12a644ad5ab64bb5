"""Phase 3: SeqGAN's loop of discriminator and policy-gradient updates (section 2.3).

`AdversarialPhase.step` is one step. It leads to four other files:

1. `rollout_workers.py`: samplers write endings and their completions, and scorers score them.
2. `models/rollouts.py`: how completions are sampled, and how their scores become token rewards.
3. `discriminator.py`: the discriminator's loss and update.
4. `policy_loss.py`: the generator's loss and its baselines.

With `credit=beams` the samplers search instead, and `floors.py` keeps the endings varied.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from storyray.data.tokens import PAD
from storyray.endings.training.base import EndingPhase, TrainContext
from storyray.endings.training.batches import Batch, random_batch, repeat_in_groups
from storyray.endings.training.corpus_rewards import closeness_rewards, fluency_rewards
from storyray.endings.training.discriminator import DiscriminatorTrainer
from storyray.endings.training.floors import Floors
from storyray.endings.training.policy_loss import (
    Baseline,
    PolicyLossInputs,
    policy_loss,
    regression_loss,
    rloo_baseline,
    shuffle_advantages,
)
from storyray.endings.training.rollout_queue import (
    RolloutQueue,
    ScheduledBatch,
    WeightPublisher,
    gather_endings,
)
from storyray.endings.training.rollout_workers import Experience, RolloutWorkers
from storyray.endings.training.validation import (
    OWN_REWARD,
    ProblemDetector,
    Validator,
    own_reward_metrics,
)
from storyray.models.discriminators.base import Discriminator
from storyray.models.policy import Policy
from storyray.models.weights import copy_sharing_frozen
from storyray.training.best_model import BestModelTracker
from storyray.training.phase import Split
from storyray.training.train_state import TrainState, warmup_stable_decay

_LEAST_SPREAD = 1e-4  # below which advantages are rounding errors, and are not scaled up


class AdversarialPhase(EndingPhase):
    """Trains the discriminator and the generator in turn, and keeps the best generator.

    The discriminator's score cannot rank generators, because it moves and a collapse raises it.
    So closeness on the validation stories ranks them, or else the user's own rewards.
    """

    def __init__(
        self,
        ctx: TrainContext,
        policy: Policy,
        discriminator: Discriminator,
        workers: RolloutWorkers,
        validator: Validator,
        start: int,
    ) -> None:
        self._settings = settings = ctx.settings.adversarial
        super().__init__(ctx, policy, settings.steps)
        self.validate_every, self._validator = settings.check_every, validator
        self._d_trainer = DiscriminatorTrainer(ctx, discriminator)
        self._g_trainer = PolicyGradientTrainer(ctx, policy)
        self._g_weights = WeightPublisher(policy, workers, start * settings.g_steps)
        self._d_weights = WeightPublisher(discriminator, workers, start * settings.d_steps)
        self._queue = RolloutQueue(
            ctx, self._schedule(start), workers, self._g_weights, self._d_weights
        )
        self._problems = ProblemDetector(ctx)
        self.state = {
            "generator": self._g_trainer.train_state,
            "baseline": self._g_trainer.baseline,
            "discriminator": self._d_trainer.train_state,
            "signal": self._problems,
        }
        if (floors := self._g_trainer.floors) is not None:
            self.state["floors"] = floors
            if start == 0:
                stories = np.linspace(0, len(ctx.splits.train) - 1, floors.window).astype(int)
                decoded = self._queue.search(ctx.splits.train, stories, settings.group)
                floors.start(gather_endings(ctx, decoded, floors.window))
        own_rewards = ctx.settings.own_rewards
        self.best = BestModelTracker(
            nn.ModuleDict({"generator": policy, "discriminator": discriminator}),
            OWN_REWARD if any(reward.weight for reward in own_rewards.values()) else "closeness",
            self._problems.find,
            own_rewards,
            keep_last=settings.keep == "last",
            on_restore=self._republish,
        )

    def step(self, index: int) -> None:
        """Makes `d_steps` discriminator updates, and then `g_steps` generator updates.

        The queue yields each batch of stories with the rollout workers' `Experience` for it.
        """
        settings = self._settings
        rate_scale = warmup_stable_decay(1, index, self.steps) if settings.decay else 1
        for _ in range(settings.d_steps):
            batch, generated = self._queue.get()
            self._d_trainer.update(batch, generated.endings, settings.discriminator_learning_rate)
            self._d_weights.version += 1
        for _ in range(settings.g_steps):
            version = self._g_weights.version
            batch, experience = self._queue.get(prefetch_to=version + settings.max_lag)
            experience = self._with_corpus_rewards(batch, experience)
            self._g_trainer.update(batch, experience, rate_scale)
            self._g_weights.version += 1
            self._problems.observe(experience)
            self.meter.add("lag", version - experience.version)

    def evaluate(self, split: Split) -> dict[str, float]:
        ctx, held_out = self._ctx, self._ctx.held_out(split)
        own, on_beams = bool(ctx.settings.own_rewards), self._settings.credit == "beams"
        samples = self._queue.sample_held_out(held_out, scored=own and not on_beams)
        metrics = self.perplexity(held_out) | self._d_trainer.evaluate(samples)
        if on_beams:  # measure what is trained, which is what `generate` will write
            stories = np.arange(len(held_out.corpus))
            samples = self._queue.search(held_out.corpus, stories, ctx.settings.decoding.beams, own)
        if split == "validation":
            metrics |= self._validator.measure(self.policy, samples if on_beams else None)
        return metrics | own_reward_metrics(ctx, samples)

    def save(self) -> None:
        self._ctx.store.save_discriminator("adversarial", self._d_trainer.network)
        self._ctx.store.save_policy("adversarial", self.policy)

    def _schedule(self, start: int) -> Iterator[ScheduledBatch]:
        """Yields the batches in the order that `step` takes them."""
        settings = self._settings
        for index in range(start, self.steps):
            first_version = index * settings.g_steps
            for d_step in range(settings.d_steps):
                # "judge" is only a label in the random seed. Stored runs depend on it.
                yield self._d_trainer.schedule(first_version, "judge", index, d_step)
            for version in range(first_version, first_version + settings.g_steps):
                yield self._g_trainer.schedule(version)

    def _with_corpus_rewards(self, batch: Batch, experience: Experience) -> Experience:
        """Adds the rewards that need the human ending or the MLE model, which scorers lack."""
        ctx, settings, endings = self._ctx, self._settings, experience.endings
        if settings.group_size > 1 and settings.closeness:
            scores = closeness_rewards(ctx, self._validator.space, batch, endings)
            self.meter.add("closeness_reward", scores.sum(), len(scores))
            experience = experience.plus(settings.closeness * scores)
        if settings.group_size > 1 and settings.fluency:
            assert self._g_trainer.ref_policy is not None
            scores = fluency_rewards(ctx, self._g_trainer.ref_policy, batch, endings)
            self.meter.add("fluency_reward", scores.sum(), len(scores))
            experience = experience.plus(settings.fluency * scores)
        return experience

    def _republish(self) -> None:
        self._g_weights.version += 1
        self._d_weights.version += 1


class PolicyGradientTrainer:
    """Updates the generator: token rewards become advantages, and those go into `policy_loss`."""

    def __init__(self, ctx: TrainContext, policy: Policy) -> None:
        self._ctx, self._device = ctx, ctx.dist.device
        self._settings = settings = ctx.settings.adversarial
        length, from_prefix = ctx.settings.data.ending_length, settings.baseline == "prefix"
        self.baseline = Baseline(length, from_prefix, settings.effective_stride).to(self._device)
        needed = settings.kl or settings.fluency
        self.ref_policy = copy_sharing_frozen(policy.to(self._device)) if needed else None
        self.train_state, on_beams = TrainState(policy, ctx.dist), settings.credit == "beams"
        self.floors = Floors(settings, length, ctx.tokenizer.decode) if on_beams else None
        self.objective = regression_loss if on_beams else policy_loss

    def schedule(self, policy_version: int) -> ScheduledBatch:
        """Draws the stories of one update. A context's group of endings stays on one rank."""
        ctx, settings = self._ctx, self._settings
        size = settings.batch_size // settings.group_size
        batch = random_batch(
            ctx.splits.train, size, ctx.dist, ctx.settings, "policy", policy_version
        )
        batch = repeat_in_groups(batch, settings.group_size)
        scheduled = ScheduledBatch(batch, policy_version, scored=True)
        if settings.credit == "beams":
            return replace(scheduled, beams=settings.group, kept=settings.group)
        return replace(scheduled, rollouts=settings.effective_rollouts)

    def update(self, batch: Batch, experience: Experience, rate_scale: float = 1) -> None:
        """Takes `epochs` optimiser steps on a batch of sampled and scored endings."""
        meter, settings = self._ctx.meter, self._settings
        with meter.timing("generator"):
            inputs = self.inputs(batch, experience, self.advantages(batch, experience))
            for epoch in range(settings.epochs):
                if epoch:
                    log_probs, human = self._log_probs(batch, experience)
                    inputs = replace(inputs, log_probs=log_probs, human_log_probs=human)
                loss = self.objective(inputs, settings)
                mean_loss = loss.value / settings.batch_size
                norm = self.train_state.update(mean_loss, rate_scale * settings.learning_rate)
                meter.add("gradient_norm", norm)
                meter.update(loss.metrics)
        meter.update(experience.reward_metrics())

    def advantages(self, batch: Batch, experience: Experience) -> Tensor:
        """Returns each token's reward less its baseline, [B, T]. It updates what it remembers."""
        assert experience.rewards is not None
        settings, all_reduce = self._settings, self._ctx.dist.all_reduce
        rewards, mask = experience.rewards.to(self._device), experience.mask.to(self._device)
        if settings.group_size > 1:
            advantages = (rewards - rloo_baseline(rewards, settings.group_size)) * mask
        else:
            advantages = (rewards - self.baseline(rewards)) * mask
        if settings.normalize:
            squares, tokens = all_reduce(torch.stack([advantages.square().sum(), mask.sum()]))
            advantages = advantages / (squares / tokens).sqrt().clamp(min=_LEAST_SPREAD)
        if settings.shuffle_rewards:
            advantages = shuffle_advantages(advantages, mask, batch.rng_keys.to(self._device))
        self.baseline.update(*all_reduce(torch.stack([rewards.sum(0), mask.sum(0)])))
        if self.floors is not None:
            stories, endings = settings.batch_size // settings.group, experience.endings
            best = self._ctx.dist.gather(endings[:: settings.group], stories)
            bonuses, metrics = self.floors.bonuses(endings, best)
            self._ctx.meter.update(metrics)
            advantages = advantages + bonuses.to(self._device)[:, None] * mask
        return advantages

    def inputs(self, batch: Batch, experience: Experience, advantages: Tensor) -> PolicyLossInputs:
        """Runs the forward passes of a batch's first epoch. It changes no state."""
        settings, device, ref_log_probs = self._settings, self._device, None
        log_probs, human_log_probs = self._log_probs(batch, experience)
        if self.ref_policy is not None:
            contexts, endings = batch.contexts.to(device), experience.endings.to(device)
            with self._ctx.hardware.autocast(), torch.no_grad():
                ref_log_probs = self.ref_policy(contexts, endings, settings.temperature)
        return PolicyLossInputs(
            log_probs=log_probs,
            old_log_probs=log_probs.detach(),
            sampler_log_probs=experience.log_probs.to(device),
            advantages=advantages,
            mask=experience.mask.to(device),
            ref_log_probs=ref_log_probs,
            human_log_probs=human_log_probs,
            human_tokens=(batch.human_endings[:: settings.group_size] != PAD).sum().to(device),
        )

    def _log_probs(self, batch: Batch, experience: Experience) -> tuple[Tensor, Tensor | None]:
        """Returns those of the sampled endings and, for teacher forcing, of the human ones."""
        settings, device, group = self._settings, self._device, self._settings.group_size
        contexts, endings = batch.contexts.to(device), experience.endings.to(device)
        human, keys = batch.human_endings[::group].to(device), batch.rng_keys[::group].to(device)
        with self._ctx.hardware.autocast():
            log_probs = self.train_state.forward(contexts, endings, settings.temperature)
            if not settings.teacher_forcing:
                return log_probs, None
            return log_probs, self.train_state.forward(contexts[::group], human, rng_keys=keys)
