"""`storyray bench mle`."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from storyray.bench.stories import held_out_as_splits
from storyray.bench.timing import conditions, ratio, spreads, time_in_turn
from storyray.config.loading import replace
from storyray.data.tokens import PAD, START, as_one_text
from storyray.endings.run import EndingRun
from storyray.endings.training.base import TrainContext
from storyray.endings.training.mle import MlePretraining
from storyray.endings.training.trainer import train_context
from storyray.models.hardware import Hardware, using_threads
from storyray.models.policy import Policy
from storyray.models.randomness import example_keys
from storyray.training.data_parallel import DistContext

_STEPS = 15  # in a turn


def bench_mle(run: str | Path, repeats: int = 5, threads: int | None = None) -> dict[str, Any]:
    """Stories a second, with the run's generator and batch size and the same targets."""
    opened = EndingRun.open(run)
    stage = opened.models.choose_stage("mle")
    # Endings with no context are cheap and would count as stories. Guidance needs them.
    settings = replace(
        opened.settings, {"mle.without_context": 0, "decoding.guidance": 0, "precision": "auto"}
    )
    dist = DistContext(Hardware.detect().device)
    ctx = train_context(opened, settings, held_out_as_splits(opened), dist)
    hardware = ctx.hardware
    phase = MlePretraining(ctx, opened.models.load_policy(stage))
    phase.steps = 2 * (repeats + 1) * _STEPS

    def in_turns(step: Callable[[int], None]) -> Callable[[int], object]:
        def side(turn: int) -> None:
            for index in range(turn * _STEPS, (turn + 1) * _STEPS):
                step(index)

        return side

    plain = _plain_step(ctx, opened.models.load_policy(stage).to(hardware.device))
    with using_threads(threads):
        seconds = time_in_turn(
            {"ours": in_turns(phase.step), "plain": in_turns(plain)}, repeats, hardware
        )
        stories = _STEPS * min(settings.mle.batch_size, len(ctx.splits.train))
        return {
            "speedup": ratio(seconds, "plain", "ours"),
            "stories_per_second": {
                name: stories / statistics.median(s) for name, s in seconds.items()
            },
            **conditions(hardware),
            **spreads(seconds),
        }


def _plain_step(ctx: TrainContext, policy: Policy) -> Callable[[int], None]:
    """Random batches padded to their longest story, every logit at every position, float32."""
    corpus, settings, device = ctx.splits.train, ctx.settings, ctx.hardware.device
    optimizer = torch.optim.AdamW(policy.parameters(), settings.mle.learning_rate)

    def step(index: int) -> None:
        stories = np.random.default_rng(index).permutation(corpus.endings)[
            : settings.mle.batch_size
        ]
        contexts = corpus.contexts(stories, settings.data.max_context_tokens).to(device)
        endings = corpus.targets(stories, settings.data.ending_length).to(device)
        if settings.mle.every_sentence:
            contexts, endings = contexts[:, :0], as_one_text(contexts, endings)
        decoded = policy.generator.teacher_forced(
            contexts, endings, example_keys(len(stories), index).to(device)
        )
        logits = F.linear(decoded.features, *policy.generator.output_layer)
        logits.scatter_add_(1, decoded.boosted, decoded.boosts)
        optimizer.zero_grad()
        targets = endings.masked_fill(endings == START, PAD).flatten()
        F.cross_entropy(logits, targets, ignore_index=PAD).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()

    return step
