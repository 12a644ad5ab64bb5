import torch
from torch.testing import assert_close

from storyray.endings.settings import AdversarialSettings
from storyray.endings.training.discriminator import discriminator_loss
from storyray.endings.training.policy_loss import (
    Baseline,
    PolicyLossInputs,
    kl_penalty,
    policy_loss,
)


def every_token(logits):
    """Each token as a one-token ending, [V, 1]."""
    return logits.log_softmax(0)[:, None]


def loss_of(log_probs, sampler_log_probs, advantages):
    inputs = PolicyLossInputs(log_probs, sampler_log_probs, advantages, torch.ones(3, 1).bool())
    return policy_loss(inputs, AdversarialSettings(max_importance=2))


def test_importance_weights_recover_the_gradient_from_a_stale_sampler():
    logits = torch.tensor([0.5, -0.2, 0.1], requires_grad=True)
    stale, rewards = every_token(torch.tensor([0.1, 0.2, 0.0])), torch.tensor([[1.0], [0.0], [0.4]])

    expected_loss = loss_of(every_token(logits), stale, stale.exp() * rewards).value

    exact = -(every_token(logits).exp() * rewards).sum()
    assert_close(*(torch.autograd.grad(loss, logits) for loss in (expected_loss, exact)))


def test_importance_weights_are_truncated():
    log_probs, advantages = every_token(torch.zeros(3)), torch.ones(3, 1)

    fresh, stale = (loss_of(log_probs, log_probs - gap, advantages) for gap in (0, 9))

    assert stale.value == 2 * fresh.value
    assert [each.metrics["clipped_share"].total for each in (fresh, stale)] == [0, 3]


def test_the_kl_penalty_has_the_gradient_of_the_kl_divergence():
    logits = torch.tensor([0.5, -0.2, 0.1], requires_grad=True)
    anchor, log_probs = every_token(torch.tensor([-1.0, 0.2, 0.0])), every_token(logits)

    expected_loss = kl_penalty(log_probs, anchor, log_probs.detach().exp())

    exact = (every_token(logits).exp() * (every_token(logits) - anchor)).sum()
    assert_close(*(torch.autograd.grad(loss, logits) for loss in (expected_loss, exact)))


def test_the_baseline_follows_each_positions_mean_and_keeps_those_it_does_not_see():
    baseline = Baseline(3, from_prefix=False)
    for _ in range(2000):
        baseline.update(torch.tensor([2.0, 0.9, 0.0]), torch.tensor([10.0, 1.0, 0.0]))
    assert_close(baseline(torch.zeros(1, 3)), torch.tensor([[0.2, 0.9, 0.5]]))


def test_the_discriminator_loss_wants_the_first_ending_human_and_no_other():
    sure = torch.tensor([[[-9.0, 9.0], [9.0, -9.0], [0.0, 0.0]]])
    loss = discriminator_loss(sure, torch.tensor([0.5, 0.3, 0.2]))
    assert_close(loss, 0.2 * torch.tensor(2.0).log())
