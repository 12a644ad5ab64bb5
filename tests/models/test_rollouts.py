import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from storyray.bench.memory import PeakMemory
from storyray.data.tokens import END, PAD, split_sentences
from storyray.models import naive
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import OutputLayer, Sampling
from storyray.models.randomness import example_keys
from storyray.models.rollouts import sample_rollouts
from storyray.models.weights import flatten_weights
from tests import toy

LAYOUTS = {
    "merged": {"merge": True},
    "static": {"merge": False},
    "tiled": {"merge": True, "tile_rows": 3},
    "chunked by row": {"merge": True, "chunk_branches": 20},
    "chunked by rollout": {"merge": False, "chunk_branches": 11},
}


@pytest.mark.parametrize("way", LAYOUTS)
@pytest.mark.parametrize(
    ("shared", "attention", "copying"),
    [(True, True, True), (True, False, False), (False, True, True), (False, False, False)],
)
def test_rewards_equal_the_plain_reference(device, way, shared, attention, copying):
    policy = toy.make_policy(device, 200, shared=shared, attention=attention, copying=copying)
    network, contexts = toy.make_discriminator(device, 200), toy.make_contexts(device)
    rng_keys, hardware = example_keys(3, "twin").to(device), toy.hardware(device, **LAYOUTS[way])

    branches, rewards = toy.sample_and_score(
        policy, network, contexts, rng_keys, 3, hardware, 6, 0.8
    )

    endings, expected = naive.rewards(policy, network, contexts, rng_keys, 3, 6, 0.8)
    assert torch.equal(branches.endings.long(), endings)
    assert_close(rewards, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("way", "stride"), [("merged", 1), ("static", 2), ("chunked by rollout", 4)]
)
def test_every_kind_and_stride_equals_uncached_passes(kind, device, way, stride):
    policy = toy.make_policy(device, 24, kind)
    network, contexts = toy.make_discriminator(device, 24), toy.make_contexts(device)[[0, 1, 1, 2]]
    rng_keys, hardware = example_keys(4, "twin").to(device), toy.hardware(device, **LAYOUTS[way])
    arguments = policy, network, contexts, rng_keys, 6 if stride == 4 else 2

    branches, rewards = toy.sample_and_score(*arguments, hardware, 9, 0.8, stride)

    endings, expected = naive.rewards(*arguments, 9, 0.8, stride)
    assert torch.equal(branches.endings.long(), endings)
    assert_close(rewards, expected, atol=1e-4, rtol=0)
    assert branches.tokens.shape[1] == 1 + 8 // stride * arguments[-1]


def test_every_reward_converges_to_its_exact_expectation(kind, device):
    policy, network = toy.make_policy(device, kind=kind), toy.make_discriminator(device)
    contexts, every = toy.make_contexts(device).repeat(4, 1), toy.every_ending(device)

    branches, rewards = toy.sample_and_score(
        policy, network, contexts, example_keys(12, "exact"), 4000, toy.hardware(device)
    )

    expected = torch.zeros_like(rewards)
    for row, ending in enumerate(branches.endings):
        probs = toy.exact_probabilities(policy, contexts[row]).detach()
        scores = toy.exact_scores(network, contexts[row])
        for position in range(int((ending != PAD).sum())):
            agree = (every[:, : position + 1] == ending[: position + 1]).all(1)
            expected[row, position] = (probs * scores)[agree].sum() / probs[agree].sum()
    assert_close(rewards, expected, atol=0.015, rtol=0)
    # A reward in the wrong row or position would be far outside that tolerance.
    assert (expected - expected.roll(1, 0))[:, 0].abs().mean() > 0.1
    assert expected.diff(dim=1)[branches.endings[:, 1:] != PAD].abs().mean() > 0.04


@pytest.mark.parametrize("merge", [True, False])
def test_the_last_token_gets_the_endings_own_score_and_padding_gets_nothing(kind, device, merge):
    policy, network = toy.make_policy(device, kind=kind), toy.make_discriminator(device)
    contexts = toy.make_contexts(device).repeat(30, 1)

    branches, rewards = toy.sample_and_score(
        policy, network, contexts, example_keys(90, "ends"), 2, toy.hardware(device, merge=merge)
    )

    endings = branches.endings.long()
    lengths = (endings != PAD).sum(1)
    assert set(lengths.tolist()) == {1, 2, 3, 4}
    assert not (endings == END).any(1).all(), "some endings should be cut at the limit"
    own = network(split_sentences(contexts), endings[:, None]).softmax(-1)[:, 0, 1]
    assert_close(rewards.gather(1, lengths[:, None] - 1)[:, 0], own, atol=1e-4, rtol=0)
    assert not rewards[endings == PAD].any()


def test_padding_and_batch_mates_change_no_ending_or_reward(kind, device):
    policy, network = toy.make_policy(device, kind=kind), toy.make_discriminator(device)
    contexts, rng_keys = toy.make_contexts(device).repeat(4, 1), example_keys(12, "mates")
    hardware = toy.hardware(device)

    together, rewards = toy.sample_and_score(
        policy, network, F.pad(contexts, (0, 9)), rng_keys, 5, hardware
    )

    for row, context in enumerate(contexts):
        bare = context[context != PAD][None]
        alone, own = toy.sample_and_score(policy, network, bare, rng_keys[row, None], 5, hardware)
        assert torch.equal(alone.tokens[0], together.tokens[row])
        assert_close(own[0], rewards[row], atol=1e-4, rtol=0)


def test_loaded_weights_replace_the_old_ones(kind, device):
    contexts, rng_keys, hardware = (
        toy.make_contexts(),
        example_keys(3, "load"),
        toy.hardware(device),
    )
    policy, network = toy.make_policy(kind=kind), toy.make_discriminator(seed=7)
    sampler, scorer = Sampler(policy, hardware), Scorer(toy.make_discriminator(), hardware)
    toy.nudge(policy)
    before = sampler.sample(contexts, rng_keys, 4, toy.LENGTH, Sampling())
    scorer.rewards(contexts, before.tokens)

    sampler.load(flatten_weights(policy))
    scorer.load(flatten_weights(network))

    after = sampler.sample(contexts, rng_keys, 4, toy.LENGTH, Sampling())
    expected, rewards = toy.sample_and_score(policy, network, contexts, rng_keys, 4, hardware)
    assert torch.equal(after.tokens, expected.tokens)
    assert not torch.equal(after.tokens, before.tokens)
    assert_close(scorer.rewards(contexts, after.tokens), rewards)


def test_bfloat16_stays_close_to_float32(kind, device):
    policy, network = toy.make_policy(device, kind=kind), toy.make_discriminator(device)
    contexts = toy.make_contexts(device).repeat(20, 1)
    half = toy.hardware(device, dtype=torch.bfloat16)

    branches, rewards = toy.sample_and_score(
        policy, network, contexts, example_keys(60, "half"), 4, half
    )

    exact = Scorer(network, toy.hardware(device)).rewards(contexts, branches.tokens)
    assert (rewards - exact).abs().mean() < 0.01
    assert (branches.log_probs - policy(contexts, branches.endings.long())).abs().mean() < 0.02


@pytest.mark.parametrize(("kind", "merge"), [("lstm", False), *((k, True) for k in toy.KINDS)])
def test_peak_memory_is_flat_in_the_number_of_rollouts(kind, merge):
    policy = toy.make_policy(vocabulary=8192, kind=kind)
    network = toy.make_discriminator(vocabulary=8192)
    hardware = toy.hardware("cpu", merge=merge, chunk_branches=256, tile_rows=10**6)

    def peak(rollouts):
        with PeakMemory() as memory:
            toy.sample_and_score(
                policy, network, toy.make_contexts(), torch.arange(3), rollouts, hardware
            )
        return memory.peak

    assert peak(600) < 1.5 * peak(100)


class Trace(TorchDispatchMode):
    """Each operator that runs, with the shapes of what it returns."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append(
            (operator, [getattr(each, "shape", None) for each in tree_leaves(result)])
        )
        return result


@pytest.mark.parametrize("merge", [True, False])
def test_the_static_layout_alone_runs_the_same_operators_whatever_the_values(merge):
    """That is what lets a GPU capture it as a graph, and it can be checked without one."""
    policy, network = toy.make_policy(), toy.make_discriminator()
    options = {
        "rollouts": range(4),
        "length": 5,
        "output": OutputLayer(policy, Sampling(), tile_rows=256),
        "hardware": toy.hardware("cpu", merge=merge),
    }

    def trace(contexts, rng_keys):
        sentences = split_sentences(contexts)
        with Trace() as traced:
            tokens = sample_rollouts(policy, contexts, rng_keys, **options).tokens
            network.score_branches(sentences, tokens, 1, merge)
        return traced.calls

    first = trace(toy.make_contexts(), torch.arange(3))
    assert (first == trace(toy.make_contexts().flip(0), torch.arange(3, 6))) != merge
    waits = ("_local_scalar_dense", "nonzero", "unique", "masked_select")
    assert any(name in str(operator) for operator, _ in first for name in waits) == merge


@pytest.mark.cuda
def test_a_gpu_never_waits_for_the_host():
    policy, network = toy.make_policy("cuda"), toy.make_discriminator("cuda")
    contexts, rng_keys = toy.make_contexts("cuda"), torch.arange(3, device="cuda")
    sentences, hardware = split_sentences(contexts), toy.hardware("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = OutputLayer(policy, Sampling(), hardware.tile_rows)
        branches = sample_rollouts(
            policy,
            contexts,
            rng_keys,
            rollouts=range(4),
            length=5,
            output=output,
            hardware=hardware,
        )
        scores = network.score_branches(sentences, branches.tokens, 1, hardware.merge)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scores.shape == (3, 17)
