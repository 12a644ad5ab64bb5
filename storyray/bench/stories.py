"""Real stories to time training on. A run keeps only its held-out ones."""

from storyray.data.corpus import Corpus, HeldOut, Splits
from storyray.endings.run import EndingRun
from storyray.endings.settings import EndingSettings


def held_out_as_splits(run: EndingRun) -> Splits:
    """The weights that a benchmark trains on these are thrown away."""
    tokenizer = run.tokenizer
    validation, test = (
        HeldOut.encode(run.held_out(name), tokenizer) for name in ("validation", "test")
    )
    return Splits(Corpus.encode([validation.stories, test.stories], tokenizer), validation, test)


def without_own_rewards(settings: EndingSettings) -> EndingSettings:
    """A benchmark is given a run, and must not import what a stranger's settings name."""
    return settings.model_copy(update={"rewards": EndingSettings().rewards})
