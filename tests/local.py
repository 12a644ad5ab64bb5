"""Training in the test's own process, with no Ray."""

from functools import partial

import torch

from storyray.runs.files import read_tensors
from storyray.systems.local_training import train_in_process
from storyray.systems.opening import open_for_training
from storyray.systems.recipes import load_settings
from storyray.systems.runs import RUNS

TINY = (
    "precision=float32",
    "data.max_stories=200",
    "data.held_out=10",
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
    "adversarial.keep=last",  # or tests of its weights might compare the MLE model with itself
    "logging.every=1",
    "logging.validations=1",
)
ON_CPU = tuple(f"resources.{role}.gpus=0" for role in ("trainers", "samplers", "scorers"))
TRAINED = (
    "precision=float32",
    "mle.steps=300",
    "discriminator.steps=10",
    "adversarial.steps=2",
    "adversarial.keep=last",
)


def with_pretrained(hub, generator=None, lora=False, encoder=False):
    """Overrides that give a TINY run the models of the `hub` fixture."""
    return (
        *(
            [f"generator.pretrained={hub / generator}", "mle.learning_rate=0.01"]
            if generator
            else []
        ),
        *(["generator.lora_rank=2"] if lora else []),
        *([f"discriminator.encoder={hub / 'bert'}"] if encoder else []),
    )


TINY_NARRATIVE = (
    "data.max_stories=80",
    "data.held_out=4",
    "skipgram={steps: 12, width: 8, batch_size: 32}",
    "story.max_events=8",
    "ddpg={steps: 6, episodes: 6, batch_size: 16, hidden: 16, replay: 60, check_every: 2}",
    "logging={every: 1, validations: 1}",
)
"""A narrative run of a few steps, whose replay buffer fills and wraps."""


def train_locally(
    out, *overrides, recipe="smoke", data="sample", source=None, report=None, device="cpu"
):
    settings = load_settings(recipe, overrides)
    run = RUNS[settings.system].at(out)
    resumed = run.exists
    with open_for_training(run, settings, data, source) as train_data:
        train_in_process(run, train_data, resumed, report or (lambda progress: None), device=device)
    return run


narrate_locally = partial(train_locally, recipe="narrative")


def weights(run, stage="adversarial"):
    """Both networks of a stage as one vector."""
    files = (run.models.generator_file(stage), run.models.discriminator_file(stage))
    parts = (read_tensors(file)[0] for file in files)
    return torch.cat(
        [t.flatten() for part in parts for t in part.values() if t.is_floating_point()]
    )


def column(run, phase, name):
    """From step 1 on."""
    rows = (row for row in run.metrics.rows() if row["phase"] == phase and row["step"])
    return [row[name] for row in rows if name in row]
