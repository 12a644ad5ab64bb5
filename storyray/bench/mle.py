"""`storyray bench mle`: times MLE pre-training against a plain training loop."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from storyray.bench.context import bench_context
from storyray.bench.timing import ratio, report, time_in_turn
from storyray.config.loading import replace
from storyray.data.tokens import PAD, START, as_one_text
from storyray.endings.run import EndingRun
from storyray.endings.training.base import TrainContext
from storyray.endings.training.mle import MlePretraining
from storyray.models.hardware import using_threads
from storyray.models.policy import Policy
from storyray.models.randomness import example_keys

_STEPS = 15  # in a turn


def bench_mle(run: str | Path, repeats: int = 5, threads: int | None = None) -> dict[str, Any]:
    """Measures stories a second, with the run's generator and batch size on both sides."""
    opened = EndingRun.open(run)
    stage = opened.models.choose_stage("mle")
    # Endings with no context are cheap and would count as stories. Guidance needs them.
    changes = {"mle.without_context": 0, "decoding.guidance": 0, "precision": "auto"}
    ctx = bench_context(opened, replace(opened.settings, changes))
    phase = MlePretraining(ctx, opened.models.load_policy(stage))
    phase.steps = 2 * (repeats + 1) * _STEPS
    plain = _plain_step(ctx, opened.models.load_policy(stage).to(ctx.hardware.device))
    sides = {"ours": partial(_run_turn, phase.step), "plain": partial(_run_turn, plain)}
    stories = _STEPS * min(ctx.settings.mle.batch_size, len(ctx.splits.train))
    with using_threads(threads):
        seconds = time_in_turn(sides, repeats, ctx.hardware)
        rates = {name: stories / statistics.median(turns) for name, turns in seconds.items()}
        speedup = ratio(seconds, "plain", "ours")
        return {"speedup": speedup, "stories_per_second": rates, **report(ctx.hardware, seconds)}


def _run_turn(step: Callable[[int], None], turn: int) -> None:
    for index in range(turn * _STEPS, (turn + 1) * _STEPS):
        step(index)


def _plain_step(ctx: TrainContext, policy: Policy) -> Callable[[int], None]:
    """Returns the baseline's step: random padded batches, a full softmax everywhere, in float32."""
    corpus, settings, device = ctx.splits.train, ctx.settings, ctx.hardware.device
    optimizer = torch.optim.AdamW(policy.parameters(), settings.mle.learning_rate)

    def step(index: int) -> None:
        shuffled = np.random.default_rng(index).permutation(corpus.endings)
        stories = shuffled[: settings.mle.batch_size]
        contexts = corpus.contexts(stories, settings.data.max_context_tokens).to(device)
        endings = corpus.targets(stories, settings.data.ending_length).to(device)
        if settings.mle.every_sentence:
            contexts, endings = contexts[:, :0], as_one_text(contexts, endings)
        rng_keys = example_keys(len(stories), index).to(device)
        decoded = policy.generator.teacher_forced(contexts, endings, rng_keys)
        logits = F.linear(decoded.features, *policy.generator.output_layer)
        logits.scatter_add_(1, decoded.copy_tokens, decoded.copy_logits)
        optimizer.zero_grad()
        targets = endings.masked_fill(endings == START, PAD).flatten()
        F.cross_entropy(logits, targets, ignore_index=PAD).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()

    return step
