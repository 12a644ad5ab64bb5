"""Beam search. With one beam it is greedy decoding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.data.tokens import END, PAD, START, without_context
from storyray.models.generator import NEVER
from storyray.models.policy import OutputLayer, Policy, Sampling

_PLAUSIBLE = math.log(0.1)
_MAX_GAIN = 2.0


@dataclass(frozen=True)
class Hypotheses:
    """The best endings of each context, best first. A score of -inf marks an empty beam."""

    tokens: Tensor  # [B, beams, T]
    scores: Tensor  # [B, beams], log-probability / length ** length_penalty


@torch.no_grad()
def beam_search(
    policy: Policy,
    contexts: Tensor,
    beams: int,
    length: int,
    length_penalty: float = 0.0,
    guidance: float = 0.0,
    no_repeat: int | None = None,
) -> Hypotheses:
    """Keeps the `beams` best prefixes at each step. Finished endings compete with them."""
    count, device = len(contexts), contexts.device
    output = OutputLayer(policy, Sampling(), tile_rows=count * beams)
    row = torch.arange(count, device=device)[:, None]
    inputs = [contexts, without_context(contexts)] if guidance else [contexts]
    states = [policy.generator.encode(context) for context in inputs]
    tokens = contexts.new_full((count, 1, 1), START)
    totals = torch.zeros(count, 1, device=device)
    scores, lengths = totals, totals
    done = torch.zeros_like(totals, dtype=torch.bool)  # `states` hold only the others

    for _ in range(length):
        prefixes = tokens[~done]
        stepped = [state.step(prefixes[:, -1]) for state in states]
        log_probs, *prior = (
            output.logits(decoded, prefixes[:, -1]).float().log_softmax(1) for _, decoded in stepped
        )
        if no_repeat is not None and prefixes.shape[1] >= no_repeat:
            log_probs.scatter_(1, _repeating(prefixes, no_repeat), NEVER)
        if prior:
            log_probs = guide(log_probs, prior[0], prefixes, guidance)

        # A prefix has `beams` children at most, and a finished ending has one: itself, padded.
        top = log_probs.topk(min(beams, log_probs.shape[1]))
        steps = log_probs.new_full((*done.shape, top.values.shape[1]), -torch.inf)
        children = torch.full_like(steps, PAD, dtype=torch.long)
        steps[:, :, 0] = 0
        steps[~done] = top.values.masked_fill(top.values < NEVER / 2, -torch.inf)
        children[~done] = top.indices

        candidates, lengths = totals[..., None] + steps, lengths + ~done
        ranked = (candidates / lengths[..., None] ** length_penalty).flatten(1)
        scores, best = ranked.topk(min(beams, ranked.shape[1]))
        parents = best // steps.shape[2]
        totals, lengths = candidates.flatten(1).gather(1, best), lengths.gather(1, parents)
        next_tokens = children.flatten(1).gather(1, best).masked_fill(totals.isinf(), PAD)
        tokens = torch.cat([tokens[row, parents], next_tokens[..., None]], dim=2)
        state_rows = ((~done).flatten().cumsum(0) - 1).view_as(done).gather(1, parents)
        done = (next_tokens == END) | (next_tokens == PAD)
        if done.all():
            break
        states = [state.select(state_rows[~done]) for state, _ in stepped]
    return Hypotheses(tokens[:, :, 1:], scores)


def _repeating(prefixes: Tensor, size: int) -> Tensor:
    """Returns the tokens that would repeat one of a row's n-grams of `size`, padded with PAD."""
    ngrams = prefixes.unfold(1, size, 1)
    return ngrams[:, :, -1] * (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(2)


def guide(log_probs: Tensor, prior: Tensor, prefixes: Tensor, guidance: float) -> Tensor:
    """Returns log-probabilities [N, V] that favour the tokens which the context makes likelier.

    This is the MMI objective of Li et al. (2016), from log-probabilities with and without the
    context. Tokens under a tenth as likely as the best are left alone, or it would favour nonsense.
    Gains are clamped, and tokens in `prefixes` [N, t] lose, or it would keep repeating a rare word.
    """
    best = log_probs.amax(1, keepdim=True)
    rows, tokens = (log_probs >= best + _PLAUSIBLE).nonzero(as_tuple=True)  # a few in each row
    plausible = log_probs[rows, tokens]
    gains = (plausible - prior[rows, tokens]).clamp(-_MAX_GAIN, _MAX_GAIN)
    gains = guidance * gains.masked_fill((prefixes[rows] == tokens[:, None]).any(1), -_MAX_GAIN)
    # The plausible tokens keep their total probability, and share it out anew.
    masses = torch.stack([plausible, plausible + gains], dim=1).sub(best[rows]).exp()
    before, after = masses.new_zeros(len(best), 2).index_add_(0, rows, masses).log().T
    return log_probs.index_put((rows, tokens), plausible + gains + (before - after)[rows])
