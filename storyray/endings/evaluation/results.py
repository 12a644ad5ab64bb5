"""What evaluating a run finds. It is saved in the run, for the report."""

import hashlib
import json
import logging
from dataclasses import dataclass, field, replace

from storyray.config.section import without_folders
from storyray.endings.closeness import closeness
from storyray.endings.evaluation.text_metrics import bleu
from storyray.endings.model_store import Stage
from storyray.endings.run import EndingRun
from storyray.evaluation.estimates import Scores
from storyray.evaluation.saved import load

log = logging.getLogger(__name__)


SEARCH = 0.0
"""On a curve, the temperature that stands for default decoding."""


@dataclass
class ModelResult:
    """Endings to the test stories, or to the first of them, and their figures."""

    endings: list[str]
    scores: Scores
    curve: dict[float, "ModelResult"] = field(default_factory=dict)
    choices: dict[str, list[int]] = field(default_factory=dict)
    """For cloze items that have no answers: each method's choice, 1 or 2."""


@dataclass(frozen=True)
class Conditions:
    """Figures compare only when these are equal."""

    test_stories: int
    curve_stories: int
    """The first of the test stories, on which the curve is drawn and the judge is asked."""
    space: str
    judge: str | None
    cloze: str | None
    cloze_items: int
    cloze_sha256: str | None


@dataclass(frozen=True)
class Evaluation:
    conditions: Conditions
    people: ModelResult
    stages: dict[Stage, ModelResult]
    models: dict[Stage, str]
    """The run's `fingerprints` when it was measured."""
    untuned: ModelResult | None = None
    version: int = 1
    """Of its closeness. A saved evaluation that has none is of version 1."""

    @staticmethod
    def saved(run: EndingRun) -> "Evaluation | None":
        """The run's last evaluation, unless its models have changed since."""
        found = load(Evaluation, run)
        if found is None or found.models != fingerprints(run):
            return None
        return _upgraded(found, run) if found.version == 1 else found


def _upgraded(old: Evaluation, run: EndingRun) -> Evaluation:
    """Rescores the saved endings, and keeps the cloze and judge figures, which take long."""
    space, stories = run.space, run.held_out("test")
    for model in filter(None, (*old.stages.values(), old.untuned)):
        model.scores["bleu"] = bleu(model.endings, [story[-1] for story in stories])
        for part in (model, *model.curve.values()):
            part.scores["closeness"] = closeness(space, part.endings, stories[: len(part.endings)])
    named = old.conditions.space
    if named != space.name:
        named = f"{without_folders(named)} for cloze and, for closeness, {space.name}"
    return replace(old, conditions=replace(old.conditions, space=named), version=2)


def fingerprints(run: EndingRun) -> dict[Stage, str]:
    return {stage: _fingerprint(run, stage) for stage in run.models.finished_stages()}


def _fingerprint(run: EndingRun, stage: Stage) -> str:
    """Of all that decides a stage's figures."""
    settings = run.settings
    digest = hashlib.sha256(
        json.dumps([settings.decoding.model_dump(), settings.data.model_dump()]).encode()
    )
    for file in (run.models.generator_file(stage), run.models.discriminator_file(stage)):
        digest.update(file.read_bytes() if file.exists() else b"")
    return digest.hexdigest()
