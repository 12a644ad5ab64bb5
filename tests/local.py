"""Training in the test's own process, with no Ray."""

import torch

from storyray.config.loading import load_settings
from storyray.models.hardware import Hardware
from storyray.runs.endings import EndingRun
from storyray.runs.files import read_tensors
from storyray.runs.narrative import NarrativeRun
from storyray.runs.starting import claim
from storyray.training.crew import LocalCrew
from storyray.training.ddpg.engine import LocalEngine
from storyray.training.loop import Trainer
from storyray.training.narrative.loop import train_narrative
from storyray.training.team import Team

TINY = (
    "precision=float32",
    "data.max_stories=200",
    "tokenizer.size=500",
    "generator.embedding=16",
    "generator.hidden=16",
    "discriminator.hidden=8",
    "mle.steps=6",
    "mle.batch_size=9",
    "mle.sampled_tokens=20",
    "discriminator.steps=4",
    "discriminator.batch_size=7",
    "adversarial.steps=4",
    "adversarial.batch_size=5",
    "adversarial.kl=0.1",
    "adversarial.check_every=3",
    "logging.every=1",
    "logging.validations=1",
)
ON_CPU = tuple(f"resources.{role}.gpus=0" for role in ("trainers", "samplers", "scorers"))
TRAINED = ("precision=float32", "mle.steps=250", "discriminator.steps=10", "adversarial.steps=2")
SHORT_TALE = (
    "data.max_stories=80",
    "skipgram={steps: 12, width: 8, batch_size: 32}",
    "story.max_events=8",
    "ddpg={steps: 6, episodes: 6, batch_size: 16, hidden: 16, replay: 60, check_every: 2}",
    "logging={every: 1, validations: 1}",
)
"""A narrative run of a few steps, whose replay buffer fills and wraps."""


def train_locally(
    out, *overrides, recipe="smoke", data="sample", source=None, report=None, device="cpu"
):
    run, settings = EndingRun.at(out), load_settings(recipe, overrides)
    hardware = Hardware.detect(device, settings.precision)
    resumed = run.exists
    with claim(run, settings, data, source) as splits:
        Trainer(
            run,
            splits,
            Team(torch.device(device)),
            lambda policy, discriminator: LocalCrew(policy, discriminator, hardware),
            report or (lambda progress: None),
        ).train(resumed)
    return run


def narrate_locally(out, *overrides, recipe="narrative", data="sample", source=None, report=None):
    run, settings = NarrativeRun.at(out), load_settings(recipe, overrides)
    resumed = run.exists
    with claim(run, settings, data, source) as anthology:
        train_narrative(
            run,
            anthology,
            lambda make_envs: LocalEngine(make_envs, settings.ddpg, settings.seed),
            report or (lambda progress: None),
            resumed,
        )
    return run


def weights(run, stage="adversarial"):
    """Both networks of a stage as one vector."""
    files = (run.networks.generator_file(stage), run.networks.discriminator_file(stage))
    parts = (read_tensors(file)[0] for file in files)
    return torch.cat(
        [t.flatten() for part in parts for t in part.values() if t.is_floating_point()]
    )


def column(run, phase, name):
    """From step 1 on."""
    rows = (row for row in run.metrics.rows() if row["phase"] == phase and row["step"])
    return [row[name] for row in rows if name in row]
