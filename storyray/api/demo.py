"""`storyray demo`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from storyray.api.evaluate import report
from storyray.api.generate import generate
from storyray.api.train import train
from storyray.data.reading import SAMPLE
from storyray.endings.inference import Completion
from storyray.endings.model_store import STAGES, Stage
from storyray.endings.run import EndingRun
from storyray.storage import StoragePath
from storyray.training.progress import Progress


@dataclass(frozen=True)
class Demo:
    run: EndingRun
    completions: dict[Stage, list[Completion]]
    """Each stage's endings for the first few test stories."""
    report: StoragePath


def demo(
    out: str | Path = "runs/demo", on_progress: Callable[[Progress], None] = lambda progress: None
) -> Demo:
    """Trains all three phases on the generated sample, finishes unseen stories and reports."""
    run = EndingRun(train("demo", SAMPLE, out, on_progress=on_progress).path)
    contexts = [story[:-1] for story in run.held_out("test")[:3]]
    completions = {stage: list(generate(run.path, contexts, stage=stage)) for stage in STAGES}
    return Demo(run, completions, report(run.path))
