"""`storyray demo`."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from storyray.api.evaluate import report
from storyray.api.train import train
from storyray.config.loading import replace
from storyray.data.reading import SAMPLE
from storyray.data.sample import right_endings
from storyray.endings.inference import Completion, EndingModel
from storyray.endings.model_store import STAGES, Stage
from storyray.endings.run import EndingRun
from storyray.storage import StoragePath
from storyray.systems.local_training import train_in_process
from storyray.systems.opening import open_for_training
from storyray.training.progress import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demo:
    run: EndingRun
    completions: dict[Stage, list[Completion]]
    """Each stage's endings for the first few test stories."""
    report: StoragePath
    right: dict[str, float]
    """The share of right endings to the test stories: `mle`, `adversarial` and `control`."""


def demo(
    out: str | Path = "runs/demo", on_progress: Callable[[Progress], None] = lambda progress: None
) -> Demo:
    """Trains all three phases on the generated sample, and checks the endings against its grammar.

    The only reward is the discriminator's, so training never sees the check.
    """
    run = EndingRun(train("demo", SAMPLE, out, on_progress=on_progress).path)
    contexts = [tuple(story[:-1]) for story in run.held_out("test")]
    models = {str(stage): EndingModel(run, stage) for stage in STAGES}
    completions = {stage: list(models[stage].complete(contexts[:3])) for stage in STAGES}
    models["control"], allowed = _control(run), right_endings()
    right = {
        name: fmean(e in allowed[c] for c, e in zip(contexts, model.write(contexts), strict=True))
        for name, model in models.items()
    }
    return Demo(run, completions, report(run.path), right)


def _control(run: EndingRun) -> EndingModel:
    """Repeats the adversarial phase with shuffled rewards, in this process to save Ray's start."""
    log.info("Training a control, whose rewards are shuffled.")
    settings = replace(run.settings, {"adversarial": {"shuffle_rewards": True, "keep": "last"}})
    with tempfile.TemporaryDirectory() as folder:
        control = EndingRun.at(Path(folder) / "control")
        with open_for_training(control, settings, SAMPLE, run) as splits:
            train_in_process(control, splits, False, lambda progress: None)
        return EndingModel(control, "adversarial")
