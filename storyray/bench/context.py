"""Sets up training on a finished run, for the benchmarks that time it."""

import torch

from storyray.data.corpus import Corpus, HeldOut, Splits
from storyray.endings.run import EndingRun
from storyray.endings.settings import EndingSettings
from storyray.endings.training.base import TrainContext
from storyray.endings.training.trainer import train_context
from storyray.models.hardware import Hardware
from storyray.training.data_parallel import DistContext


def bench_context(
    run: EndingRun,
    settings: EndingSettings,
    device: torch.device | None = None,
    on_test: bool = True,
) -> TrainContext:
    """Returns a context that trains on the validation stories and, `on_test`, the test stories.

    Those are the only stories that a run keeps. The weights trained on them are thrown away.
    """
    tokenizer = run.tokenizer
    validation, test = (HeldOut.encode(run.held_out(n), tokenizer) for n in ("validation", "test"))
    train = validation.corpus
    if on_test:
        train = Corpus.encode([validation.stories, test.stories], tokenizer)
    dist = DistContext(Hardware.detect(device).device)
    return train_context(run, settings, Splits(train, validation, test), dist)


def without_own_rewards(settings: EndingSettings) -> EndingSettings:
    """Drops the reward functions, since a benchmark must not import code that a run names."""
    return settings.model_copy(update={"rewards": EndingSettings().rewards})
