"""The results of evaluating a run. They are saved in the run, for the report."""

import hashlib
import json
from dataclasses import dataclass, field, replace

from storyray.config.section import without_folders
from storyray.endings.closeness import closeness
from storyray.endings.evaluation.text_metrics import bleu
from storyray.endings.model_store import Stage
from storyray.endings.run import EndingRun
from storyray.evaluation.estimates import Scores
from storyray.evaluation.saved import load

SEARCH = 0.0
"""The key of default decoding on a curve, whose other keys are sampling temperatures."""


@dataclass
class ModelResult:
    """A model's endings and their metrics. `curve` has the same for each temperature."""

    endings: list[str]
    scores: Scores
    curve: dict[float, "ModelResult"] = field(default_factory=dict)
    choices: dict[str, list[int]] = field(default_factory=dict)
    """For cloze items that have no answers: each method's choice, 1 or 2."""


@dataclass(frozen=True)
class Conditions:
    """What an evaluation was measured on. Metrics are comparable only when this is equal."""

    test_stories: int
    curve_stories: int
    """How many of the first test stories were used for the curve and by the judge."""
    space: str
    judge: str | None
    cloze: str | None
    cloze_items: int
    cloze_sha256: str | None


@dataclass(frozen=True)
class Evaluation:
    """The contents of a run's `evaluation.json`."""

    conditions: Conditions
    people: ModelResult
    stages: dict[Stage, ModelResult]
    models: dict[Stage, str]
    """The run's `fingerprints` when it was measured."""
    untuned: ModelResult | None = None
    version: int = 1
    """The version of closeness that was used. A file that does not say used version 1."""

    @staticmethod
    def saved(run: EndingRun) -> "Evaluation | None":
        """Loads the run's last evaluation, unless its models have changed since."""
        evaluation = load(Evaluation, run)
        if evaluation is None or evaluation.models != fingerprints(run):
            return None
        return _upgraded(evaluation, run) if evaluation.version == 1 else evaluation


def _upgraded(old: Evaluation, run: EndingRun) -> Evaluation:
    """Rescores the saved endings. It keeps the cloze and judge metrics, which are slow to make."""
    space, stories = run.space, run.held_out("test")
    for model in filter(None, (*old.stages.values(), old.untuned)):
        model.scores["bleu"] = bleu(model.endings, [story[-1] for story in stories])
        for part in (model, *model.curve.values()):
            part.scores["closeness"] = closeness(space, part.endings, stories[: len(part.endings)])
    space_name = old.conditions.space
    if space_name != space.name:
        space_name = f"{without_folders(space_name)} for cloze and, for closeness, {space.name}"
    return replace(old, conditions=replace(old.conditions, space=space_name), version=2)


def fingerprints(run: EndingRun) -> dict[Stage, str]:
    return {stage: _fingerprint(run, stage) for stage in run.models.finished_stages()}


def _fingerprint(run: EndingRun, stage: Stage) -> str:
    """Hashes all that decides a stage's metrics: its weights, decoding and data settings."""
    settings = run.settings
    # A stored evaluation stays valid only while the same settings are hashed.
    sizes = {"max_stories", "held_out", "max_context_tokens", "max_ending_tokens"}
    described = [settings.decoding.model_dump(), settings.data.model_dump(include=sizes)]
    digest = hashlib.sha256(json.dumps(described).encode())
    for file in (run.models.generator_file(stage), run.models.discriminator_file(stage)):
        digest.update(file.read_bytes() if file.exists() else b"")
    return digest.hexdigest()
