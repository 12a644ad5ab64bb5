import torch

from storyray.models.randomness import derive_seed, dropout, example_keys, uniforms


def test_the_stream_is_splitmix64(device):
    # The generator's first outputs from state 0, as its reference implementation gives them.
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    drawn = uniforms(
        torch.zeros(1, dtype=torch.long, device=device), torch.arange(3, device=device)
    )
    assert drawn[0].tolist() == [(bits >> 40) / 2**24 for bits in published]


def test_neighbouring_steps_and_examples_are_uniform_and_unrelated():
    rng_keys = torch.cat([example_keys(8, 0, "policy", step) for step in range(4)])
    numbers = uniforms(rng_keys, torch.arange(20_000))

    assert (numbers.histc(10, 0, 1) / numbers.numel() - 0.1).abs().max() < 0.002
    assert (numbers.corrcoef() - torch.eye(32)).abs().max() < 0.035
    assert derive_seed(1, 23) != derive_seed(12, 3)


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = dropout(torch.ones(200, 3, 100), 0.25, example_keys(200, "drop"), site=0)

    assert abs((dropped == 0).float().mean() - 0.25) < 0.01
    assert abs(dropped.mean() - 1) < 0.015
