import torch
from torch.testing import assert_close

from storyray.data.tokens import PAD, previous_tokens
from storyray.models import naive
from storyray.models.randomness import example_keys
from storyray.models.sampled_softmax import SampledVocab
from tests import toy

COUNTS = (1e5 / torch.arange(1, 1001)).long()


def test_the_sampled_tokens_estimate_a_sum_over_the_vocabulary_without_bias():
    needed, terms = torch.tensor([999, 3, 500, 3]), torch.linspace(1, 2, 1000)

    samples = [
        SampledVocab.draw(needed, COUNTS, 200, key[None]) for key in example_keys(1500, "lists")
    ]

    sums = torch.stack([(terms[each.tokens] * each.corrections.exp()).sum() for each in samples])
    assert abs(sums.mean() - terms.sum()) < 4 * sums.std() / len(sums) ** 0.5
    for each in samples[:20]:
        indices = each.indices(1000)[needed]
        assert len(each.tokens.unique()) == 256
        assert torch.equal(each.tokens[indices], needed)
        assert not each.corrections[indices].any()


def test_nothing_is_sampled_when_the_whole_vocabulary_would_be():
    assert SampledVocab.draw(torch.tensor([5]), COUNTS, 950, example_keys(1, "all")) is None


def test_sampled_log_probabilities_and_their_gradient_equal_plain_autograd(device):
    policy, contexts = toy.make_policy(device, vocabulary=1000), toy.make_contexts(device)
    endings = torch.tensor([[900, 6, 5, 2], [7, 2, 0, 0], [40, 41, 6, 999]], device=device)
    needed = torch.cat([contexts, endings], dim=1).flatten().cpu()
    vocab = SampledVocab.draw(needed, COUNTS, 100, example_keys(1, "list")).to(device)

    fast = policy(contexts, endings, sampled_vocab=vocab)

    decoded = policy.generator.teacher_forced(contexts, endings)
    logits = naive.logits(policy, decoded, previous_tokens(endings).flatten())
    total = (logits[:, vocab.tokens] + vocab.corrections).logsumexp(1)
    plain = (logits.gather(1, endings.view(-1, 1))[:, 0] - total).view_as(endings) * (
        endings != PAD
    )
    assert_close(fast, plain, atol=1e-4, rtol=0)
    assert_close(
        *(toy.gradient(each.sum(), policy) for each in (fast, plain)), atol=1e-4, rtol=1e-3
    )
