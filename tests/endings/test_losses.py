import torch
from torch.testing import assert_close

from storyray.endings.settings import AdversarialSettings
from storyray.endings.training.discriminator import classification_loss, pairwise_loss
from storyray.endings.training.policy_loss import (
    Baseline,
    PolicyLossInputs,
    clipped_objective,
    kl_penalty,
    policy_loss,
    regression_loss,
)


def every_token(logits):
    """Each token as a one-token ending, [V, 1]."""
    return logits.log_softmax(0)[:, None]


def loss_of(log_probs, sampler_log_probs, advantages):
    mask = torch.ones(3, 1).bool()
    inputs = PolicyLossInputs(log_probs, log_probs.detach(), sampler_log_probs, advantages, mask)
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


def test_a_token_that_has_moved_past_the_clip_earns_no_more_but_is_still_pulled_back():
    ratios = torch.tensor([1.1, 1.3, 0.7, 1.3, 0.7], requires_grad=True)
    advantages = torch.tensor([2.0, 2, 2, -2, -2])

    (gradient,) = torch.autograd.grad(clipped_objective(ratios, advantages, 0.2).sum(), ratios)

    assert gradient.tolist() == [2, 0, 2, -2, 0]


def regression_of(log_probs, reference, rewards, kl):
    mask = torch.ones_like(rewards).bool()
    inputs = PolicyLossInputs(log_probs, log_probs.detach(), 0 * rewards, rewards, mask, reference)
    return regression_loss(inputs, AdversarialSettings(credit="beams", group=2, kl=kl)).value


def test_regression_finds_the_kl_regularised_optimum_from_any_groups_that_connect_the_endings():
    reference, logits = torch.tensor([1.0, -0.5, 0.2, 0.0]), torch.zeros(4, requires_grad=True)
    rewards, groups = torch.tensor([[0.1], [0.9], [0.4], [-0.3]]), [0, 1, 0, 1, 1, 2, 3, 2]
    optimizer = torch.optim.SGD([logits], lr=1)

    for _ in range(200):
        optimizer.zero_grad()
        parts = (every_token(logits), every_token(reference), rewards)
        regression_of(*(part[groups] for part in parts), kl=0.5).backward()
        optimizer.step()

    assert_close(logits.softmax(0), (reference + rewards[:, 0] / 0.5).softmax(0))


def test_on_samples_regression_has_the_gradient_of_the_kl_regularised_reward():
    logits = torch.tensor([0.5, -0.2, 0.1], requires_grad=True)
    log_probs, reference = every_token(logits), every_token(torch.tensor([-1.0, 0.2, 0.0]))
    rewards = torch.tensor([[1.0], [0.0], [0.4]])

    expected_loss = sum(
        log_probs[pair].sum().exp().detach()
        * regression_of(log_probs[pair], reference[pair], rewards[pair], kl=0.3)
        for pair in torch.cartesian_prod(torch.arange(3), torch.arange(3))
    )

    exact = -(log_probs.exp() * (rewards - 0.3 * (log_probs - reference))).sum()
    gradients = (torch.autograd.grad(x, logits, retain_graph=True) for x in (expected_loss, exact))
    assert_close(*gradients)


def test_the_baseline_follows_each_positions_mean_and_keeps_those_it_does_not_see():
    baseline = Baseline(3, from_prefix=False)
    for _ in range(2000):
        baseline.update(torch.tensor([2.0, 0.9, 0.0]), torch.tensor([10.0, 1.0, 0.0]))
    assert_close(baseline(torch.zeros(1, 3)), torch.tensor([[0.2, 0.9, 0.5]]))


def test_the_discriminator_loss_wants_the_first_ending_human_and_no_other():
    sure = torch.tensor([[[-9.0, 9.0], [9.0, -9.0], [0.0, 0.0]]])
    loss = classification_loss(sure, torch.tensor([[0.6, 0.4]]))
    assert_close(loss, 0.2 * torch.tensor(2.0).log())


def test_the_pairwise_loss_is_least_where_the_human_ending_leads_around_even_odds():
    def loss(human, wrong):
        return pairwise_loss(torch.tensor([[[0, human], [0.0, wrong]]]), torch.ones(1, 1))

    assert_close(loss(1, -1), -torch.tensor(2.0).sigmoid().log())
    assert loss(1, -1) < loss(4, 2) < loss(-1, 1)
