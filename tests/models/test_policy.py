import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from storyray.data.tokens import PAD, START, as_one_text, previous_tokens, without_context
from storyray.models import naive
from storyray.models.inference import Sampler
from storyray.models.policy import Sampling
from storyray.models.randomness import example_keys
from tests import toy


def sample(policy, contexts, sampling, name="policy"):
    sampler = Sampler(policy, toy.hardware(contexts.device))
    return sampler.sample(contexts, example_keys(len(contexts), name), 0, toy.LENGTH, sampling)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.7])
def test_sampler_and_trainer_give_an_ending_the_same_log_probability(kind, device, temperature):
    policy, contexts = toy.make_policy(device, kind=kind), toy.make_contexts(device).repeat(50, 1)

    sampled = sample(policy, contexts, Sampling(temperature))

    endings = sampled.endings.long()
    assert_close(sampled.log_probs, policy(contexts, endings, temperature), atol=1e-4, rtol=0)
    banned = F.pad(policy.banned, (0, 1))[previous_tokens(endings), endings]
    assert not banned[endings != PAD].any()


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_endings_are_sampled_as_often_as_their_probability(kind, device, temperature):
    policy, context = toy.make_policy(device, kind=kind), toy.make_contexts(device)[0]
    exact = toy.exact_probabilities(policy, context, temperature).detach()

    endings = sample(policy, context.expand(30_000, -1), Sampling(temperature)).endings

    frequencies = (endings[:, None] == toy.every_ending(device)).all(2).float().mean(0)
    assert float(exact.sum()) == pytest.approx(1, abs=1e-4)
    assert ((frequencies - exact).abs() <= 4.5 * (exact / 30_000).sqrt() + 1e-4).all()


@pytest.mark.parametrize("copying", [True, False])
def test_log_probabilities_and_their_gradient_equal_plain_autograd(device, copying):
    policy = toy.make_policy(device, copying=copying)
    contexts = toy.make_contexts(device).repeat(10, 1)
    endings = sample(policy, contexts, Sampling()).endings.long()
    advantages = torch.randn(endings.shape, device=device)

    fast, plain = (
        policy(contexts, endings, 0.7),
        naive.log_probs(policy, contexts, endings, 0.7),
    )

    assert_close(fast, plain, atol=1e-4, rtol=0)
    gradients = [toy.gradient((advantages * each).sum(), policy) for each in (fast, plain)]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_mixed_precision_gives_nearly_the_float32_gradient(kind, device):
    policy, contexts = toy.make_policy(device, kind=kind), toy.make_contexts(device).repeat(10, 1)
    endings = sample(policy, contexts, Sampling()).endings.long()
    with toy.hardware(device, dtype=torch.bfloat16).autocast():
        mixed = policy(contexts, endings)

    # As small as a token's part in a large batch, where float16 would have lost it.
    near, exact = (
        toy.gradient(each.sum() * 1e-8, policy) for each in (mixed, policy(contexts, endings))
    )
    assert (near - exact).norm() < 0.05 * exact.norm()


def test_one_pass_over_a_story_gives_its_ending_the_same_log_probabilities(kind, device):
    policy, endings = toy.make_policy(device, kind=kind), toy.every_ending(device)[[0, 5, -1]]
    for contexts in (toy.make_contexts(device), without_context(toy.make_contexts(device))):
        stories = as_one_text(contexts, endings)

        whole = policy(contexts[:, :0], stories)

        last = ((stories == START).cumsum(1) > 0) & (stories > START)
        assert_close(whole[last], policy(contexts, endings)[endings != PAD])
        assert torch.equal(whole != 0, stories > START)


def test_no_token_of_a_story_sees_a_later_one(kind, device):
    policy, contexts = toy.make_policy(device, kind=kind), toy.make_contexts(device)
    stories = as_one_text(contexts, toy.every_ending(device)[[2, 5, -1]])

    whole = policy(contexts[:, :0], stories)

    for cut in range(1, stories.shape[1]):
        assert_close(policy(contexts[:, :0], stories[:, :cut]), whole[:, :cut])


@pytest.mark.parametrize(
    "options",
    [{"dropout": 0.3}, {"dropout": 0.3, "shared": False}, *({"kind": k} for k in toy.KINDS[1:])],
    ids=str,
)
def test_padding_and_batch_mates_change_no_loss_or_gradient(device, options):
    policy = toy.make_policy(device, **options)
    contexts = toy.make_contexts(device)[[0, 1, 2, 2]]
    endings = toy.every_ending(device)[[0, 5, -1, 9]]  # of 1 token, of 3, and cut at the limit
    rng_keys = example_keys(4, "dropout").to(device)

    together = policy(F.pad(contexts, (0, 5)), F.pad(endings, (0, 3)), rng_keys=rng_keys).sum()

    alone = sum(
        policy(context[context != PAD][None], ending[ending != PAD][None], rng_keys=key[None]).sum()
        for context, ending, key in zip(contexts, endings, rng_keys, strict=True)
    )
    assert_close(together, alone)
    assert_close(toy.gradient(together, policy), toy.gradient(alone, policy), atol=1e-4, rtol=1e-3)
    assert torch.isclose(together, policy(contexts, endings).sum()) != ("dropout" in options)


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(2, 1.0, 2), (None, 1e-6, 1), (99, 1.0, 4)])
def test_truncated_sampling_keeps_the_likeliest_tokens(device, top_k, top_p, kept):
    policy, context = toy.make_policy(device), toy.make_contexts(device)[0]
    firsts = toy.every_ending(device)[:, 0]
    probs = torch.zeros(8, device=device).index_add(
        0, firsts, toy.exact_probabilities(policy, context)
    )

    endings = sample(policy, context.expand(2000, -1), Sampling(1.0, top_k, top_p)).endings

    assert set(endings[:, 0].tolist()) == set(probs.topk(kept).indices.tolist())


def test_mixed_precision_is_unbiased_on_confident_and_on_unlikely_tokens(device):
    policy, contexts = (
        toy.make_policy(device, copying=False),
        toy.make_contexts(device).repeat(40, 1),
    )
    policy.generator.output_bias.data[toy.A] += 12
    endings = torch.tensor([[toy.A, toy.C, toy.A, toy.C]], device=device).repeat(120, 1)
    endings[::2] = toy.every_ending(device)[-60:]
    with toy.hardware(device, dtype=torch.bfloat16).autocast():
        mixed = policy(contexts, endings)

    exact = policy(contexts, endings)
    assert (mixed <= 0).all()
    assert (mixed - exact)[exact > -100].mean().abs() < 0.015
