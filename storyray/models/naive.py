"""Slow, plain versions of the optimised paths. Tests and `doctor` compare the two."""

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.tokens import END, PAD, previous_tokens, split_sentences
from storyray.models.discriminators.base import Discriminator, human_probability
from storyray.models.generator import NEVER, DecoderOutput
from storyray.models.policy import Policy
from storyray.models.rollouts import branch_uniforms


def logits(
    policy: Policy, decoded: DecoderOutput, previous: Tensor, temperature: float = 1.0
) -> Tensor:
    """Returns the logits [N, V] after the tokens `previous` [N], as `OutputLayer.logits` does."""
    plain = F.linear(decoded.features, *policy.generator.output_layer)
    tempered = plain.scatter_add(1, decoded.copy_tokens, decoded.copy_logits) / temperature
    banned = F.pad(policy.banned[previous], (0, plain.shape[1] - policy.banned.shape[1]))
    return tempered.masked_fill(banned.bool(), NEVER)


def log_probs(
    policy: Policy, contexts: Tensor, endings: Tensor, temperature: float = 1.0
) -> Tensor:
    """Returns what `Policy.forward` does."""
    decoded = policy.generator.teacher_forced(contexts, endings)
    table = logits(policy, decoded, previous_tokens(endings).flatten(), temperature).log_softmax(1)
    return table.gather(1, endings.reshape(-1, 1)).view_as(endings) * (endings != PAD)


def complete(
    policy: Policy, context: Tensor, prefix: list[int], noise: Tensor, temperature: float
) -> list[int]:
    """Finishes one ending, reading the context and the prefix afresh for every token."""
    ending = list(prefix)
    while len(ending) < len(noise) and END not in ending:
        tokens = context.new_tensor([[*ending, PAD]])
        decoded = policy.generator.teacher_forced(context[None], tokens)
        last = logits(policy, decoded, previous_tokens(tokens)[0], temperature)[-1]
        ending.append(int((last.double().softmax(0).cumsum(0) <= noise[len(ending)]).sum()))
    return ending


@torch.no_grad()
def rewards(
    policy: Policy,
    discriminator: Discriminator,
    contexts: Tensor,
    rng_keys: Tensor,
    rollouts: int,
    length: int,
    temperature: float = 1.0,
    stride: int = 1,
) -> tuple[Tensor, Tensor]:
    """Returns the endings and rewards [B, T] of `Sampler` and `Scorer`, one branch at a time."""
    noise = branch_uniforms(rng_keys, range(rollouts), length, stride)
    endings = contexts.new_full((len(contexts), length), PAD)
    means = torch.zeros_like(noise[:, 0])
    for row, context in enumerate(contexts):
        sentences = split_sentences(context[None])
        ending = complete(policy, context, [], noise[row, 0], temperature)
        endings[row, : len(ending)] = context.new_tensor(ending)
        for position in range(len(ending)):
            fork = position // stride
            prefix = ending[: (fork + 1) * stride]
            for rollout in range(rollouts):
                branch = min(1 + fork * rollouts + rollout, noise.shape[1] - 1)
                completion = complete(policy, context, prefix, noise[row, branch], temperature)
                classes = discriminator(sentences, context.new_tensor([[completion]]))
                means[row, position] += human_probability(classes)[0, 0] / rollouts
    return endings, means
