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
    """The best endings of each context, best first. A score of -inf marks an empty place."""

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
    """Keeps the `beams` best prefixes at each step. An ending that is whole keeps its place."""
    count, device = len(contexts), contexts.device
    output = OutputLayer(policy, Sampling(), tile_rows=count * beams)
    row = torch.arange(count, device=device)[:, None]
    views = [contexts, without_context(contexts)] if guidance else [contexts]
    states = [policy.generator.encode(view) for view in views]
    tokens = contexts.new_full((count, 1, 1), START)
    totals = torch.zeros(count, 1, device=device)
    scores, sizes = totals, totals
    whole = torch.zeros_like(totals, dtype=torch.bool)  # states hold the other prefixes alone

    for _ in range(length):
        written = tokens[~whole]
        stepped = [state.step(written[:, -1]) for state in states]
        given, *alone = (
            output.logits(decoded, written[:, -1]).float().log_softmax(1) for _, decoded in stepped
        )
        if no_repeat is not None and written.shape[1] >= no_repeat:
            given.scatter_(1, _repeating(written, no_repeat), NEVER)
        if alone:
            given = guide(given, alone[0], written, guidance)

        # A prefix has `beams` children at most, and a whole ending has one: itself, padded.
        found = given.topk(min(beams, given.shape[1]))
        steps = given.new_full((*whole.shape, found.values.shape[1]), -torch.inf)
        children = torch.full_like(steps, PAD, dtype=torch.long)
        steps[:, :, 0] = 0
        steps[~whole] = found.values.masked_fill(found.values < NEVER / 2, -torch.inf)
        children[~whole] = found.indices

        candidates, sizes = totals[..., None] + steps, sizes + ~whole
        ranked = (candidates / sizes[..., None] ** length_penalty).flatten(1)
        scores, best = ranked.topk(min(beams, ranked.shape[1]))
        parents = best // steps.shape[2]
        totals, sizes = candidates.flatten(1).gather(1, best), sizes.gather(1, parents)
        chosen = children.flatten(1).gather(1, best).masked_fill(totals.isinf(), PAD)
        tokens = torch.cat([tokens[row, parents], chosen[..., None]], dim=2)
        places = ((~whole).flatten().cumsum(0) - 1).view_as(whole).gather(1, parents)
        whole = (chosen == END) | (chosen == PAD)
        if whole.all():
            break
        states = [state.select(places[~whole]) for state, _ in stepped]
    return Hypotheses(tokens[:, :, 1:], scores)


def _repeating(written: Tensor, size: int) -> Tensor:
    """The tokens that would close a run of `size` which a row already has, with PAD to fill."""
    runs = written.unfold(1, size, 1)
    return runs[:, :, -1] * (runs[:, :, :-1] == runs[:, -1:, 1:]).all(2)


def guide(given: Tensor, alone: Tensor, written: Tensor, guidance: float) -> Tensor:
    """Log-probabilities [N, V] that favour the tokens which the context makes likelier.

    This is the mutual-information objective of Li et al. (2016), with three guards. Tokens under a
    tenth as likely as the best stay where they were, or it would favour nonsense. Gains are
    limited, and tokens already `written` [N, t] lose, or it would copy a rare word again and again.
    """
    gains = (given - alone).clamp(-_MAX_GAIN, _MAX_GAIN).scatter(1, written, -_MAX_GAIN)
    plausible = given >= given.amax(1, keepdim=True) + _PLAUSIBLE
    guided = (given + guidance * gains).masked_fill(~plausible, -torch.inf)
    share = given.masked_fill(~plausible, -torch.inf).logsumexp(1, keepdim=True)
    return torch.where(plausible, guided.log_softmax(1) + share, given)
