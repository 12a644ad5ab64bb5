import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from storyray.data.tokens import PAD, previous_tokens, without_context
from storyray.models import naive
from storyray.models.beam_search import beam_search, guide
from storyray.models.inference import Sampler
from storyray.models.policy import Sampling
from tests import toy


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_wide_beam_ranks_endings_as_exhaustive_search_does(device, penalty):
    policy, contexts = toy.make_policy(device), toy.make_contexts(device)
    every = toy.every_ending(device)

    best = beam_search(policy, contexts, len(every), toy.LENGTH, penalty)

    for row, context in enumerate(contexts):
        scores = toy.exact_probabilities(policy, context).log() / (every != PAD).sum(1) ** penalty
        scores, order = scores.detach().sort(descending=True)
        assert_close(best.scores[row], scores, atol=1e-4, rtol=0)  # -inf for the banned ones
        assert torch.equal(best.tokens[row, :20], every[order[:20]])


def test_with_no_repeats_a_wide_beam_finds_just_the_endings_that_repeat_no_pair(device):
    policy, context = toy.make_policy(device), toy.make_contexts(device)[0]
    every = toy.every_ending(device)

    best = beam_search(policy, context[None], len(every), toy.LENGTH, no_repeat=2)

    def repeats(ending):
        pairs = list(itertools.pairwise(token for token in ending if token != PAD))
        return len(set(pairs)) < len(pairs)

    possible = every[toy.exact_probabilities(policy, context) > 0].tolist()
    allowed = sorted(ending for ending in possible if not repeats(ending))
    assert sorted(best.tokens[0, best.scores[0].isfinite()].tolist()) == allowed
    assert len(allowed) < len(possible)


def test_one_beam_is_greedy_decoding(device):
    policy, contexts = toy.make_policy(device, vocabulary=200), toy.make_contexts(device)

    best = beam_search(policy, contexts, 1, 9).tokens[:, 0]

    greedy = Sampler(policy, toy.hardware(device)).sample(
        contexts, torch.arange(3), 0, 9, Sampling(top_k=1)
    )
    assert torch.equal(F.pad(best, (0, 9 - best.shape[1])), greedy.endings.long())


def test_a_narrow_beam_reports_its_endings_true_scores(device):
    policy, contexts = toy.make_policy(device, vocabulary=200), toy.make_contexts(device)

    best = beam_search(policy, contexts, 3, 7)

    exact = policy(contexts.repeat_interleave(3, 0), best.tokens.flatten(0, 1)).sum(1)
    assert_close(best.scores.flatten(), exact, atol=1e-4, rtol=0)


def test_guidance_favours_what_the_context_makes_likelier_among_plausible_tokens():
    # A usual token, an apt one, a rare name, one that is already written, and an implausible one.
    log_probs = torch.tensor([[0.4, 0.3, 0.1, 0.17, 0.03]])
    prior = torch.tensor([[0.8, 0.1, 1e-6, 0.1, 1e-6]])

    guided = guide(log_probs.log(), prior.log(), torch.tensor([[3]]), 1.0).exp()

    lifted = torch.tensor([0.4 * 0.4 / 0.8, 0.3 * 0.3 / 0.1, 0.1 * math.e**2, 0.17 / math.e**2])
    assert_close(guided[0], torch.cat([0.97 * lifted / lifted.sum(), log_probs[0, 4:]]))


def test_a_guided_beam_scores_each_ending_against_the_same_prefix_with_no_context(device):
    policy, contexts = toy.make_policy(device, vocabulary=200), toy.make_contexts(device)

    best = beam_search(policy, contexts, 3, 6, guidance=0.7)

    endings, repeated = best.tokens.flatten(0, 1), contexts.repeat_interleave(3, 0)
    log_probs, prior = (
        naive.logits(
            policy,
            policy.generator.teacher_forced(view, endings),
            previous_tokens(endings).flatten(),
        ).log_softmax(1)
        for view in (repeated, without_context(repeated))
    )
    prefixes = previous_tokens(endings)[:, None].expand(-1, endings.shape[1], -1).tril()
    guided = guide(log_probs, prior, prefixes.flatten(0, 1), 0.7)
    steps = guided.gather(1, endings.reshape(-1, 1)).view_as(endings)
    assert_close(best.scores.flatten(), (steps * (endings != PAD)).sum(1), atol=1e-4, rtol=0)
    assert not torch.equal(best.tokens, beam_search(policy, contexts, 3, 6).tokens)
