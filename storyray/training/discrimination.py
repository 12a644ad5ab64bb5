"""Phase 2: the discriminator learns to tell human endings from generated ones."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.preparation import HeldOut
from storyray.models.discriminator import GENERATED, HUMAN, Discriminator
from storyray.models.losses import discriminator_loss
from storyray.models.policy import Policy
from storyray.models.randomness import example_keys
from storyray.models.tokens import split_sentences
from storyray.runs.networks import Networks
from storyray.training.batches import Batch, random_batch, story_batch
from storyray.training.crew import Crew, Experience
from storyray.training.feed import Feed, Job, Published
from storyray.training.learner import Learner, pretraining_rate
from storyray.training.meter import Meter
from storyray.training.phase import Workbench

_MEASURED_AT_ONCE = 256


Written = Sequence[tuple[Batch, Experience]]


def write_held_out(
    bench: Workbench, held_out: HeldOut, feed: Feed, scored: bool = False
) -> Written:
    """An ending for this trainer's share of the stories, from the same random numbers each time."""
    corpus, written = held_out.corpus, []
    stories = bench.team.share(np.arange(len(corpus)))
    keys = bench.team.share(example_keys(len(corpus), "held out"))
    for start in range(0, len(stories), _MEASURED_AT_ONCE):
        part = slice(start, start + _MEASURED_AT_ONCE)
        batch = story_batch(corpus, stories[part], keys[part], bench.settings)
        written.append((batch, feed.order(Job(batch, scored=scored))()))
    return written


class Judge:
    """Trains and measures the discriminator, in this phase and the next."""

    def __init__(self, bench: Workbench, network: Discriminator) -> None:
        self._bench, self.network = bench, network
        chosen = bench.settings.discriminator
        self.learner = Learner(
            network, bench.team, slow=network.pretrained(), slow_rate=chosen.encoder_rate
        )
        mismatched = chosen.mismatched
        shares = [0.5, 0.5 * (1 - mismatched), 0.5 * mismatched]
        self._shares = torch.tensor(shares[: 3 if mismatched else 2], device=bench.team.device)

    def job(self, due: int, *name: int | str) -> Job:
        bench = self._bench
        size = bench.settings.discriminator.batch_size
        return Job(random_batch(bench.splits.train, size, bench.team, bench.settings, *name), due)

    def update(self, batch: Batch, generated: Tensor, learning_rate: float) -> None:
        bench = self._bench
        with bench.meter.timing("discriminator"):
            sentences, endings = self._inputs(batch, generated)
            with bench.hardware.autocast():
                logits = self.learner.forward(
                    sentences, endings[:, : len(self._shares)], batch.keys.to(bench.team.device)
                )
            loss = discriminator_loss(logits, self._shares)
            self.learner.update(loss / bench.settings.discriminator.batch_size, learning_rate)
        bench.meter.add("discriminator_loss", loss, len(logits))
        bench.meter.add("discriminator_accuracy", _hits(logits, negative=1), len(logits))

    @torch.no_grad()
    def measure(self, written: Written) -> dict[str, float]:
        """Paired accuracy against generated endings, and against mismatched ones."""
        meter = Meter(self._bench.team)
        names = {"discriminator_accuracy": 1, "mismatch_accuracy": 2}
        for name in names:
            meter.add(name, 0, 0)  # a trainer whose share is empty still takes part in the sum
        for batch, generated in written:
            logits = self.network(*self._inputs(batch, generated.endings))
            for name, negative in names.items():
                meter.add(name, _hits(logits, negative), len(logits))
        return meter.read()

    def _inputs(self, batch: Batch, generated: Tensor) -> tuple[Tensor, Tensor]:
        """Each context, with its human, generated and mismatched endings in one form."""
        kinds = (batch.endings, generated, batch.others)
        width = generated.shape[1]
        endings = torch.stack([F.pad(kind, (0, width - kind.shape[1])) for kind in kinds], dim=1)
        device = self._bench.team.device
        return split_sentences(batch.contexts).to(device), endings.to(device)


def _hits(logits: Tensor, negative: int) -> Tensor:
    """Counts the contexts whose human ending outscores ending `negative`. A tie counts half.

    A cut at a probability of 0.5 would not do, since the classes are far from balanced.
    """
    log_odds = logits[..., HUMAN].float() - logits[..., GENERATED].float()
    return (1 + (log_odds[:, 0] - log_odds[:, negative]).sign()).sum().detach() / 2


class Discrimination:
    def __init__(
        self, bench: Workbench, policy: Policy, network: Discriminator, crew: Crew, start: int
    ) -> None:
        self._bench, self._settings = bench, bench.settings
        self.policy = policy.to(bench.team.device)
        self._judge = Judge(bench, network)
        self.steps = bench.settings.discriminator.steps
        self.state = {"discriminator": self._judge.learner}
        generator = Published(policy, crew)
        self._feed = Feed(self._jobs(start), crew, generator, None, bench.settings, bench.meter)

    def step(self, index: int) -> None:
        # The generator stands still, so working ahead changes the speed and nothing else.
        batch, generated = self._feed.take(ahead_to=index + self._settings.adversarial.max_lag)
        rate = pretraining_rate(self._settings.discriminator.learning_rate, index, self.steps)
        self._judge.update(batch, generated.endings, rate)

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        return self._judge.measure(write_held_out(self._bench, held_out, self._feed))

    def save(self, networks: Networks) -> None:
        networks.save_discriminator("mle", self._judge.network)

    def _jobs(self, start: int) -> Iterator[Job]:
        return (
            self._judge.job(index, "discriminator", index) for index in range(start, self.steps)
        )
