"""The training objectives, each summed over its batch. Per-token tensors are [B, T], 0 at padding.

Callers divide by the size of the global batch, so that workers' gradients add up to one update.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.models.discriminator import GENERATED, HUMAN
from storyray.models.randomness import uniforms


def likelihood_loss(log_probs: Tensor) -> Tensor:
    """Maximum likelihood: minus the log of equation 1."""
    return -log_probs.sum()


def reinforce_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Its gradient is minus equation 3, with a reward and a baseline for each token."""
    return -(advantages.detach() * log_probs).sum()


def importance_weights(log_probs: Tensor, sampler_log_probs: Tensor, limit: float) -> Tensor:
    """Corrects each token for having been drawn by older, or less precise, weights."""
    return (log_probs.detach() - sampler_log_probs).exp().clamp(max=limit)


def kl_anchor_loss(log_probs: Tensor, anchor_log_probs: Tensor, weights: Tensor) -> Tensor:
    """Its expected gradient is that of KL(policy || anchor) at each prefix that was sampled."""
    return (weights * (log_probs - anchor_log_probs) ** 2).sum() / 2


def discriminator_loss(logits: Tensor, shares: Tensor) -> Tensor:
    """Cross-entropy for `logits` [B, K, 2], where ending 0 is the human one and the rest are not.

    `shares` [K] weighs the kinds of ending.
    """
    labels = torch.full(logits.shape[:2], GENERATED, device=logits.device)
    labels[:, 0] = HUMAN
    return (F.cross_entropy(logits.float().mT, labels, reduction="none") * shares).sum()


def shuffled(advantages: Tensor, real: Tensor, keys: Tensor) -> Tensor:
    """The control: the same advantages, each given to a random real token of the batch."""
    places = -1 - torch.arange(real.shape[1], device=keys.device)  # counters that no draw uses
    return advantages.masked_scatter(real, advantages[real][uniforms(keys, places)[real].argsort()])


def leave_one_out(rewards: Tensor, group: int) -> Tensor:
    """b for endings that come `group` to a context: the mean score of the others (Kool et al.
    2019). `rewards` [B, T] holds an ending's score at each of its tokens."""
    scores = rewards[:, 0].view(-1, group)
    others = (scores.sum(1, keepdim=True) - scores) / (group - 1)
    return others.view(-1, 1).expand_as(rewards)


class Baseline(nn.Module):
    """b in equation 3. It never depends on the token that it is subtracted from.

    It is a running mean of past rewards at each position. With `from_prefix`, a token that comes
    after a fork is compared with that fork's reward: it is already a Monte Carlo estimate of the
    prefix's value, and it takes out the luck of the context and of the earlier tokens.
    """

    totals: Tensor
    counts: Tensor

    def __init__(self, length: int, from_prefix: bool, stride: int = 1, decay: float = 0.9) -> None:
        super().__init__()
        self.from_prefix, self.stride, self.decay = from_prefix, stride, decay
        # Until rewards arrive: one look at a discriminator that cannot tell.
        self.register_buffer("totals", torch.full((length,), 0.5))
        self.register_buffer("counts", torch.ones(length))

    def forward(self, rewards: Tensor) -> Tensor:
        means = (self.totals / self.counts).expand_as(rewards)
        if not self.from_prefix:
            return means
        return torch.cat([means[:, : self.stride], rewards[:, : -self.stride]], dim=1)

    def update(self, totals: Tensor, counts: Tensor) -> None:
        """Takes the global batch's sum of rewards and number of tokens at each position, [T]."""
        decay = torch.where(counts > 0, self.decay, 1.0)
        self.totals.mul_(decay).add_(totals)
        self.counts.mul_(decay).add_(counts)
