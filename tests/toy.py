"""Random networks on a vocabulary so small that every ending can be listed."""

import itertools
from dataclasses import replace

import pytest
import torch

from storyray.data.tokens import END, PAD, START, UNKNOWN, split_sentences
from storyray.models import naive
from storyray.models.discriminators.base import human_probability
from storyray.models.discriminators.lstm import DiscriminatorShape, LstmDiscriminator
from storyray.models.hardware import Hardware
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Policy, Sampling
from storyray.models.seq2seq import Seq2Seq, Seq2SeqShape
from storyray.models.weights import trainable

A, B, C = WORDS = (5, 6, 7)
LENGTH = 4


KINDS = ("lstm", "llama with lora", "gpt2")
SLOW_KINDS = [pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:]]


def make_policy(device="cpu", vocabulary=8, kind="lstm", seed=0, **options):
    """`options` are an LSTM's, or changes to a transformer's configuration."""
    if kind == "lstm":
        generator = _make_lstm(vocabulary, seed, **options)
    else:
        pytest.importorskip("peft")
        from tests.transformer import make_generator

        family, *lora = kind.split()
        generator = make_generator(family, vocabulary, seed, 2 if lora else None, **options)
    banned = torch.zeros(vocabulary, B + 1)
    banned[:, [PAD, START, *range(UNKNOWN, A)]] = 1
    banned[B, B] = 1
    return Policy(generator, banned).to(device)


def _make_lstm(vocabulary, seed, shared=True, attention=True, copying=True, dropout=0.0):
    torch.manual_seed(seed)
    generator = Seq2Seq(Seq2SeqShape(vocabulary, 8, 12, shared, attention, copying, dropout))
    with torch.no_grad():
        generator.output_bias.normal_(std=0.3)
        generator.output_bias[END] += 0.5 * (vocabulary // 8) ** 0.5
        for name, parameter in generator.named_parameters():
            if name.startswith(("encoder", "decoder")):
                parameter.mul_(2)  # so that the context and the prefix both matter
        if copying:
            generator.continuation.bias.fill_(0.5)
    return generator


def nudge(policy):
    """Moves the policy's weights a little, and so away from its reference policy."""
    torch.manual_seed(2)
    for parameter in trainable(policy).values():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)


def make_discriminator(device="cpu", vocabulary=8, seed=1):
    torch.manual_seed(seed)
    network = LstmDiscriminator(DiscriminatorShape(vocabulary, 8, 10, True, 0.0))
    with torch.no_grad():
        network.classes.weight.mul_(6)  # so that scores range widely
    return network.to(device)


def make_contexts(device="cpu"):
    rows = [
        [START, A, B, END, C, C, A, END],
        [START, C, END, PAD, PAD, PAD, PAD, PAD],
        [START, B, END, A, END, B, END, PAD],
    ]
    return torch.tensor(rows, device=device)


def hardware(device, **changes):
    return replace(Hardware.detect(device, "float32"), **changes)


def sample_and_score(
    policy,
    network,
    contexts,
    rng_keys,
    rollouts,
    hardware,
    length=LENGTH,
    temperature=1.0,
    stride=1,
):
    branches = Sampler(policy, hardware).sample(
        contexts, rng_keys, rollouts, length, Sampling(temperature), stride
    )
    return branches, Scorer(network, hardware).rewards(contexts, branches.tokens, stride)


def every_ending(device="cpu"):
    """Returns all endings [N, LENGTH]: those that close with END, and those cut at the limit."""
    closed = [
        [*words, END] + [PAD] * (LENGTH - size - 1)
        for size in range(LENGTH)
        for words in itertools.product(WORDS, repeat=size)
    ]
    return torch.tensor(closed + list(itertools.product(WORDS, repeat=LENGTH)), device=device)


def exact_probabilities(policy, context, temperature=1.0):
    endings = every_ending(context.device)
    contexts = context.expand(len(endings), -1)
    return naive.log_probs(policy, contexts, endings, temperature).sum(1).exp()


@torch.no_grad()
def exact_scores(network, context):
    endings = every_ending(context.device)
    return human_probability(network(split_sentences(context[None]), endings[None]))[0]


def gradient(loss, network):
    parts = torch.autograd.grad(loss, list(trainable(network).values()))
    return torch.cat([part.flatten() for part in parts])
