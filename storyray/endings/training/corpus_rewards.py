"""Rewards that need nothing but the training stories: closeness, and fluency.

A discriminator pays for whatever people do and the policy does not, which is mostly to take risks
that a small model cannot carry off. These two pay for the plain ending that is probably true.
"""

import torch
from torch import Tensor

from storyray.data.tokens import without_context
from storyray.data.word_vectors import WordSpace
from storyray.endings.closeness import new_word_vectors
from storyray.endings.training.base import TrainContext
from storyray.endings.training.batches import Batch
from storyray.models.policy import Policy


@torch.no_grad()
def closeness_rewards(ctx: TrainContext, space: WordSpace, batch: Batch, endings: Tensor) -> Tensor:
    """Returns the cosine of what each ending and the human one add to their context, [B]."""
    contexts, written, human = (
        list(map(ctx.tokenizer.decode, part.tolist()))
        for part in (batch.contexts, endings, batch.human_endings)
    )
    left, right = (new_word_vectors(space, texts, contexts) for texts in (written, human))
    return torch.from_numpy((left * right).sum(1))


@torch.no_grad()
def fluency_rewards(ctx: TrainContext, mle_policy: Policy, batch: Batch, endings: Tensor) -> Tensor:
    """Returns the MLE model's log-probability of each ending, with no context, [B]."""
    device = ctx.dist.device
    with ctx.hardware.autocast():
        log_probs: Tensor = mle_policy(
            without_context(batch.contexts).to(device), endings.to(device)
        )
    return log_probs.sum(1).cpu()
