"""Phase 3: d discriminator steps and g generator steps in turn (Li et al. 2018, section 2.3)."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from storyray.data.preparation import HeldOut
from storyray.models import losses
from storyray.models.discriminator import Discriminator
from storyray.models.policy import Policy
from storyray.models.tokens import PAD
from storyray.models.weights import assign, learned, snapshot_of
from storyray.runs.networks import Networks
from storyray.training.batches import Batch, in_groups, random_batch
from storyray.training.course import Stateful
from storyray.training.crew import Crew, Experience
from storyray.training.discrimination import Judge, write_held_out
from storyray.training.feed import Feed, Job, Published
from storyray.training.learner import Learner
from storyray.training.likelihood import measure_perplexity
from storyray.training.phase import Workbench
from storyray.training.steering import measure_rewards


class Adversarial:
    def __init__(
        self, bench: Workbench, policy: Policy, network: Discriminator, crew: Crew, start: int
    ) -> None:
        self._bench, self.policy = bench, policy
        self._settings = settings = bench.settings.adversarial
        self.steps = settings.steps
        self._judge, self._reinforcer = Judge(bench, network), Reinforcer(bench, policy)
        self.state: dict[str, Stateful] = {
            "generator": self._reinforcer.learner,
            "baseline": self._reinforcer.baseline,
            "discriminator": self._judge.learner,
            "signal": self._reinforcer.signal,
        }
        self._networks = nn.ModuleDict({"generator": policy, "discriminator": network})
        self._generator = Published(policy, crew, start * settings.g_steps)
        self._discriminator = Published(network, crew, start * settings.d_steps)
        self._feed = Feed(
            self._jobs(start),
            crew,
            self._generator,
            self._discriminator,
            bench.settings,
            bench.meter,
        )

    def step(self, index: int) -> None:
        settings, generator = self._settings, self._generator
        for _ in range(settings.d_steps):
            batch, generated = self._feed.take()
            self._judge.update(batch, generated.endings, settings.discriminator_learning_rate)
            self._discriminator.version += 1
        for _ in range(settings.g_steps):
            batch, experience = self._feed.take(ahead_to=generator.version + settings.max_lag)
            self._reinforcer.update(batch, experience)
            self._bench.meter.add("lag", generator.version - experience.version)
            generator.version += 1

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        bench = self._bench
        written = write_held_out(bench, held_out, self._feed, bool(bench.settings.own_rewards))
        figures = self._judge.measure(written) | measure_rewards(bench, written)
        return measure_perplexity(bench, self.policy, held_out) | figures

    def rewards_differed(self) -> bool:
        return bool(self._bench.team.sum(self._reinforcer.signal.seen.float()) > 0)

    def save(self, networks: Networks) -> None:
        networks.save_discriminator("adversarial", self._judge.network)
        networks.save_policy("adversarial", self.policy)

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of both networks as they are now."""
        weights = learned(self._networks)
        return {name: value.detach().to("cpu", copy=True) for name, value in weights.items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        assign(learned(self._networks), snapshot)
        self._generator.version += 1  # or the crew would keep the weights that it has
        self._discriminator.version += 1

    def _jobs(self, start: int) -> Iterator[Job]:
        """What `step` takes, in its order."""
        settings = self._settings
        for index in range(start, self.steps):
            first = index * settings.g_steps
            for turn in range(settings.d_steps):
                yield self._judge.job(first, "judge", index, turn)
            for due in range(first, first + settings.g_steps):
                yield policy_job(self._bench, due)


def policy_job(bench: Workbench, due: int) -> Job:
    """For the generator's update number `due`. A group stays with one trainer."""
    settings, group = bench.settings.adversarial, bench.settings.adversarial.endings_each
    stories = settings.batch_size // group
    batch = random_batch(bench.splits.train, stories, bench.team, bench.settings, "policy", due)
    return Job(in_groups(batch, group), due, scored=True, rollouts=settings.completions)


class RewardSignal(nn.Module):
    """Remembers whether any update has had unequal rewards to learn from."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = nn.Buffer(torch.tensor(False))

    def update(self, rewards: Tensor, mask: Tensor, group: int) -> None:
        """Endings are compared within their group, or else across the whole batch."""
        rows = len(rewards) // group if group > 1 else 1
        rewards, mask = rewards.reshape(rows, -1), mask.reshape(rows, -1)
        self.seen |= (~rewards.isclose(rewards[:, :1], atol=0) & mask).any()

    def load_state_dict(self, state: Mapping[str, Tensor], *_: Any, **__: Any) -> Any:
        self.seen.fill_(bool(state.get("seen", True)))


class Reinforcer:
    """The generator's update: REINFORCE, held near human text by teacher forcing or a KL anchor."""

    def __init__(self, bench: Workbench, policy: Policy) -> None:
        self._bench = bench
        self._settings = settings = bench.settings.adversarial
        length, device = bench.settings.data.ending_length, bench.team.device
        from_prefix = settings.baseline == "prefix"
        self.baseline = losses.Baseline(length, from_prefix, settings.fork_every).to(device)
        self._anchor = snapshot_of(policy.to(device)) if settings.kl else None
        self.learner = Learner(policy, bench.team)
        self.signal = RewardSignal().to(device)

    def update(self, batch: Batch, experience: Experience) -> None:
        bench, settings = self._bench, self._settings
        with bench.meter.timing("generator"):
            with bench.hardware.autocast():
                loss = self.loss(batch, experience)
            norm = self.learner.update(loss / settings.batch_size, settings.learning_rate)
        bench.meter.add("gradient_norm", norm)

    def loss(self, batch: Batch, experience: Experience) -> Tensor:
        """Summed over this trainer's endings. Moves the baseline on."""
        settings, meter, team = self._settings, self._bench.meter, self._bench.team
        assert experience.rewards is not None
        contexts, endings, drawn, rewards = (
            part.to(team.device)
            for part in (
                batch.contexts,
                experience.endings,
                experience.log_probs,
                experience.rewards,
            )
        )
        real = endings != PAD
        self.signal.update(rewards, real, settings.endings_each)
        log_probs = self.learner.forward(contexts, endings, settings.temperature)
        weights = losses.importance_weights(log_probs, drawn, settings.max_importance)
        advantages = (rewards - self._expected(rewards)) * real
        if settings.shuffle_rewards:
            advantages = losses.shuffled(advantages, real, batch.keys.to(team.device))
        self.baseline.update(*team.sum(torch.stack([rewards.sum(0), real.sum(0)])))
        reinforce = losses.reinforce_loss(log_probs, weights * advantages)
        loss = settings.reward_scale * reinforce

        if self._anchor is not None:
            with torch.no_grad():
                anchored = self._anchor(contexts, endings, settings.temperature)
            loss = loss + settings.kl * losses.kl_anchor_loss(log_probs, anchored, weights)
            meter.add("kl", (log_probs - anchored).sum(), len(endings))
        if settings.teacher_forcing:
            group = settings.endings_each  # its copies of a story would all teach the same
            human, keys = (part[::group].to(team.device) for part in (batch.endings, batch.keys))
            taught = losses.likelihood_loss(
                self.learner.forward(contexts[::group], human, keys=keys)
            )
            loss = loss + settings.teacher_forcing * group * taught
            meter.add("teacher_forcing_loss", taught, (human != PAD).sum())

        tokens, final = real.sum(), rewards.gather(1, real.sum(1, keepdim=True) - 1)
        meter.add("reinforce_loss", reinforce, len(endings))
        meter.add("reward", final.sum(), len(endings))
        for name, scores in experience.scores.items():
            meter.add(f"reward/{name}", scores.sum(), len(scores))
        meter.add("reward_spread", final.std(correction=0))
        meter.add("advantage_size", advantages.abs().sum(), tokens)
        meter.add("entropy", -drawn.sum(), tokens)
        meter.add("length", tokens, len(endings))
        meter.add("log_prob_gap", (log_probs - drawn).abs().sum(), tokens)
        meter.add("clipped_share", ((weights >= settings.max_importance) & real).sum(), tokens)
        return loss

    def _expected(self, rewards: Tensor) -> Tensor:
        if self._settings.credit == "group":
            return losses.leave_one_out(rewards, self._settings.group)
        expected: Tensor = self.baseline(rewards)
        return expected
