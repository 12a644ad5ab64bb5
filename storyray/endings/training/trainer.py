"""Builds the ending generator's three phases, and hands them to the training loop."""

from collections.abc import Callable

from storyray.data.corpus import Splits
from storyray.endings.run import EndingRun
from storyray.endings.settings import EndingSettings
from storyray.endings.training.adversarial import AdversarialPhase
from storyray.endings.training.base import TrainContext
from storyray.endings.training.discriminator import DiscriminatorPretraining
from storyray.endings.training.initialization import new_discriminator, new_policy
from storyray.endings.training.mle import MlePretraining
from storyray.endings.training.rollout_workers import RolloutWorkers, ScorerSpec
from storyray.endings.training.validation import Validator
from storyray.models.hardware import Hardware
from storyray.models.policy import Policy
from storyray.training.data_parallel import DistContext
from storyray.training.loop import TrainLoop
from storyray.training.meter import Meter
from storyray.training.phase import Phase
from storyray.training.progress import Progress


def train_context(
    run: EndingRun, settings: EndingSettings, splits: Splits, dist: DistContext
) -> TrainContext:
    hardware = Hardware.detect(dist.device, settings.precision)
    return TrainContext(settings, splits, run.tokenizer, run.models, dist, hardware, Meter(dist))


def train_endings(
    run: EndingRun,
    splits: Splits,
    dist: DistContext,
    start_workers: Callable[[Policy, ScorerSpec], RolloutWorkers],
    report: Callable[[Progress], None],
    resumed: bool,
    until: str | None = None,
) -> None:
    """Trains one data-parallel rank. `start_workers` is called once, when they are first needed."""
    ctx, workers = train_context(run, run.settings, splits, dist), None

    def make_phase(name: str, start: int) -> Phase:
        nonlocal workers
        if name == "mle":
            return MlePretraining(ctx, new_policy(ctx.settings, ctx.tokenizer))
        policy = ctx.store.load_policy("mle")
        if name == "discriminator":
            discriminator = new_discriminator(ctx.settings, policy, ctx.tokenizer, splits.train)
        else:
            discriminator = ctx.store.load_discriminator("mle")
        spec = ScorerSpec(discriminator, ctx.settings.rewards, ctx.tokenizer)
        workers = workers or start_workers(policy, spec)
        if name == "discriminator":
            return DiscriminatorPretraining(ctx, policy, discriminator, workers, start)
        validator = Validator(ctx, run.space, run.metric_version)
        return AdversarialPhase(ctx, policy, discriminator, workers, validator, start)

    TrainLoop(run, dist, report).fit(make_phase, resumed, until)
