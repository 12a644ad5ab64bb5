import pytest
import torch
from torch.testing import assert_close

from storyray.models.categorical import BLOCK, inverse_cdf, truncate


def test_two_levels_choose_what_one_cumulative_sum_does(device):
    torch.manual_seed(0)
    logits = 3 * torch.randn(7, 5 * BLOCK, device=device)
    rows, uniforms = torch.randint(7, (4000,), device=device), torch.rand(4000, device=device)

    samples = inverse_cdf(logits.clone(), rows, uniforms)

    probs = logits.double().softmax(1)
    upper = probs.cumsum(1)[rows, samples.tokens]
    assert (uniforms < upper + 1e-5).all()
    assert (uniforms > upper - probs[rows, samples.tokens] - 1e-5).all()
    assert_close(samples.log_probs, logits.log_softmax(1)[rows, samples.tokens], atol=1e-4, rtol=0)


def test_the_extreme_uniforms_never_choose_an_impossible_token(device):
    logits = torch.full((1, 3 * BLOCK), -torch.inf, device=device)
    logits[0, [BLOCK + 3, BLOCK + 9]] = 50.0
    uniforms = torch.tensor([0, 1 - 2**-24], device=device)

    samples = inverse_cdf(logits, torch.zeros(2, dtype=torch.long, device=device), uniforms)

    assert samples.tokens.tolist() == [BLOCK + 3, BLOCK + 9]


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (None, 0.49, [1]),
        (None, 0.51, [1, 3]),
        (None, 0.96, [0, 1, 2, 3]),
        (2, 0.6, [1]),
        (3, 1, [0, 1, 3]),
    ],
)
def test_truncation_keeps_the_fewest_tokens_that_reach_the_share(top_k, top_p, kept):
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log()
    assert truncate(logits, top_k, top_p)[0].isfinite().nonzero()[:, 0].tolist() == kept
