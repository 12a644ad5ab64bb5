"""Monte Carlo rewards as the best published code computes them, on the same networks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.tokens import END, PAD, START, split_sentences
from storyray.models.discriminators.base import HierarchicalDiscriminator, human_probability
from storyray.models.generator import NEVER
from storyray.models.policy import Policy


@torch.no_grad()
def baseline_rewards(
    policy: Policy,
    discriminator: HierarchicalDiscriminator,
    contexts: Tensor,
    endings: Tensor,
    rollouts: int,
) -> Tensor:
    """Returns token rewards [B, T]. At each position, B x M rows continue from the cached decoder
    state with `torch.multinomial` until all have ended. Both networks encode each context once.
    """
    count, length = endings.shape
    copies = torch.arange(count, device=endings.device)[:, None].expand(-1, rollouts)
    context = discriminator.encode_contexts(split_sentences(contexts))
    cached, _ = policy.generator.encode(contexts).step(torch.full_like(endings[:, 0], START))
    rewards = torch.zeros_like(endings, dtype=torch.float)

    for position in range(int((endings != PAD).sum(1).max())):
        tokens = endings.repeat_interleave(rollouts, dim=0)
        tokens[:, position + 1 :] = PAD
        state = cached.select(copies)
        for depth in range(position + 1, length):
            previous = tokens[:, depth - 1]
            ended = (previous == END) | (previous == PAD)
            if ended.all():
                break
            state, decoded = state.step(previous)
            logits = F.linear(decoded.features, *policy.generator.output_layer)
            logits.scatter_add_(1, decoded.copy_tokens, decoded.copy_logits)
            logits[:, : policy.banned.shape[1]].add_(policy.banned[previous], alpha=NEVER)
            tokens[:, depth] = torch.multinomial(logits.softmax(1), 1)[:, 0].masked_fill(ended, PAD)
        classes = discriminator.classify_endings(context, tokens.view(count, rollouts, length))
        rewards[:, position] = human_probability(classes).mean(1)
        cached, _ = cached.step(endings[:, position])
    return rewards * (endings != PAD)
