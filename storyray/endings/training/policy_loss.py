"""The generator's objective as a pure function, and its baselines (Li et al. 2018, equation 3).

Per-token tensors are [B, T], and 0 at padding. A loss is summed over this rank's endings, and its
caller divides by the global batch size, so that the ranks' gradients add up to one update.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from storyray.endings.settings import AdversarialSettings
from storyray.models.randomness import uniforms
from storyray.training.meter import Mean


@dataclass(frozen=True)
class PolicyLossInputs:
    """The tensors of one update. Only `log_probs` and `human_log_probs` have gradients."""

    log_probs: Tensor
    """Of the sampled endings' tokens, under the policy that is being trained."""
    old_log_probs: Tensor
    """Of the same tokens, under that policy before the batch's first epoch."""
    sampler_log_probs: Tensor
    """Of the same tokens, under the weights that sampled them."""
    advantages: Tensor
    mask: Tensor
    ref_log_probs: Tensor | None = None
    """Of the same tokens, under the frozen MLE policy. None turns the KL penalty off."""
    human_log_probs: Tensor | None = None
    """Of the human endings, one row for each context. None turns teacher forcing off."""
    human_tokens: Tensor | int = 0


@dataclass(frozen=True)
class Loss:
    value: Tensor
    metrics: dict[str, Mean]


def policy_loss(inputs: PolicyLossInputs, settings: AdversarialSettings) -> Loss:
    """PPO's clipped objective, plus a KL penalty and teacher forcing.

    In a batch's first epoch every ratio is 1, and the gradient is exactly REINFORCE's.
    """
    log_probs, endings, tokens = inputs.log_probs, len(inputs.mask), inputs.mask.sum()
    # The samplers' weights can be stale or less precise, which makes the batch off-policy.
    log_gap = inputs.old_log_probs - inputs.sampler_log_probs
    weights = log_gap.exp().clamp(max=settings.max_importance)
    ratios = (log_probs - inputs.old_log_probs).exp()
    reinforce = -(weights * clipped_objective(ratios, inputs.advantages, settings.clip)).sum()
    loss = settings.reward_scale * reinforce
    metrics = {
        "reinforce_loss": Mean(reinforce, endings),
        "advantage_size": Mean(inputs.advantages.abs().sum(), tokens),
        "entropy": Mean(-inputs.sampler_log_probs.sum(), tokens),  # a sampled estimate
        "length": Mean(tokens, endings),
        "log_prob_gap": Mean(log_gap.abs().sum(), tokens),
        "clip_fraction": Mean(((ratios - 1).abs() > settings.clip).sum(), tokens),
        "clipped_share": Mean(((weights >= settings.max_importance) & inputs.mask).sum(), tokens),
    }
    if inputs.ref_log_probs is not None:
        loss = loss + settings.kl * kl_penalty(log_probs, inputs.ref_log_probs, weights)
        metrics["kl"] = Mean((log_probs - inputs.ref_log_probs).sum(), endings)
    return _with_teacher_forcing(Loss(loss, metrics), inputs, settings)


def regression_loss(inputs: PolicyLossInputs, settings: AdversarialSettings) -> Loss:
    """Regresses `kl` times each ending's log-ratio to the MLE policy onto its advantage.

    Only differences within a group count, as in REBEL (Gao et al. 2024). The optimum is the one of
    KL-regularised RL, p_MLE(y) exp(reward(y) / kl), however the endings were chosen. So they may be
    beams, which no importance weight could correct for. On samples, the gradient is RLOO's.
    """
    log_probs, endings = inputs.log_probs.sum(1), len(inputs.mask)
    reference = inputs.old_log_probs if inputs.ref_log_probs is None else inputs.ref_log_probs
    log_ratios = log_probs.detach() - reference.sum(1)
    errors = settings.reward_scale * inputs.advantages[:, 0] - settings.kl * log_ratios
    errors = errors.view(-1, settings.group_size)
    errors = (errors - errors.mean(1, keepdim=True)).flatten()
    metrics = {
        "regression_loss": Mean(errors.square().sum(), endings),
        "length": Mean(inputs.mask.sum(), endings),
        "kl": Mean(log_ratios.sum(), endings),
    }
    # This has the gradient of the squared error over 2 kl, and still has one where kl is 0.
    return _with_teacher_forcing(Loss(-errors @ log_probs, metrics), inputs, settings)


def _with_teacher_forcing(
    loss: Loss, inputs: PolicyLossInputs, settings: AdversarialSettings
) -> Loss:
    if inputs.human_log_probs is None:
        return loss
    nll = -inputs.human_log_probs.sum()
    metrics = loss.metrics | {"teacher_forcing_loss": Mean(nll, inputs.human_tokens)}
    return Loss(loss.value + settings.teacher_forcing * settings.group_size * nll, metrics)


def clipped_objective(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """A token earns no more once its probability has moved by `clip` (Schulman et al. 2017)."""
    return torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def kl_penalty(log_probs: Tensor, ref_log_probs: Tensor, weights: Tensor) -> Tensor:
    """The k2 estimator. Its expected gradient is that of KL(policy || reference) at each prefix."""
    return (weights * (log_probs - ref_log_probs) ** 2).sum() / 2


def rloo_baseline(rewards: Tensor, group_size: int) -> Tensor:
    """The RLOO baseline: the mean score of a context's other endings (Kool et al. 2019).

    It is GRPO's group baseline without the ending's own score, and with no normalisation.
    `rewards` holds an ending's score at each of its tokens.
    """
    scores = rewards[:, 0].view(-1, group_size)
    others = (scores.sum(1, keepdim=True) - scores) / (group_size - 1)
    return others.view(-1, 1).expand_as(rewards)


class Baseline(nn.Module):
    """b in equation 3. It never depends on the token that it is subtracted from.

    It is a running mean of past rewards at each position. With `from_prefix`, only the first
    `stride` tokens use that, and after them b[t] = reward[t - stride]. That reward is already a
    Monte Carlo estimate of the prefix's value, so it also cancels the context's effect.
    """

    totals: Tensor
    counts: Tensor

    def __init__(self, length: int, from_prefix: bool, stride: int = 1, decay: float = 0.9) -> None:
        super().__init__()
        self.from_prefix, self.stride, self.decay = from_prefix, stride, decay
        # It starts at 0.5, the score of a discriminator that cannot tell.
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


def shuffle_advantages(advantages: Tensor, mask: Tensor, rng_keys: Tensor) -> Tensor:
    """Gives each advantage to a random token of the batch, for the control experiment."""
    # Negative counters keep these random numbers apart from those that sampled the tokens.
    counters = -1 - torch.arange(mask.shape[1], device=rng_keys.device)
    order = uniforms(rng_keys, counters)[mask].argsort()
    return advantages.masked_scatter(mask, advantages[mask][order])
