"""Random numbers as pure functions of (seed, stream, step, example).

Nothing here has state. A retried call, a resumed run, another device or another way of splitting
a batch among workers all see the same numbers, and a checkpoint has no generator to save.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# SplitMix64's constants (Steele, Lea and Flood 2014), as the signed integers that torch has.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def example_keys(count: int, *parts: int | str) -> Tensor:
    """Returns an RNG key for each example of the batch that `parts` identify, [count]."""
    return _mix(derive_seed(*parts) + _GAMMA * torch.arange(count))


def uniforms(rng_keys: Tensor, counters: Tensor) -> Tensor:
    """Returns a number in [0, 1) for each key and counter: [B, *counters.shape]."""
    bits = _mix(rng_keys.view(-1, *[1] * counters.dim()) + _GAMMA * (counters + 1))
    return _shift(bits, 40).float().div_(2**24)


def normals(rng_keys: Tensor, counters: Tensor) -> Tensor:
    """Returns a standard normal number for each key and counter."""
    quantiles: Tensor = torch.special.ndtri(uniforms(rng_keys, counters).clamp_(min=2**-24))
    return quantiles


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Seeds torch's global generator inside the block, for a network's initial weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*parts))
        yield


def dropout(values: Tensor, rate: float, rng_keys: Tensor | None, site: int) -> Tensor:
    """Drops the same features at every position of an example [B, ..., width].

    `site` numbers a network's dropout layers. With no keys, nothing is dropped.
    """
    if rng_keys is None or rate == 0:
        return values
    width = values.shape[-1]
    counters = torch.arange(width, device=rng_keys.device) - (site + 1) * 2**32
    kept = uniforms(rng_keys, counters) >= rate
    scale = (kept / (1 - rate)).to(values.dtype)
    return values * scale.view(len(rng_keys), *[1] * (values.dim() - 2), width)


def _mix(state: Tensor) -> Tensor:
    for shift, multiplier in _MIXERS:
        state = (state ^ _shift(state, shift)) * multiplier
    return state ^ _shift(state, 31)


def _shift(bits: Tensor, count: int) -> Tensor:
    """Shifts right and fills with zeros. Torch's own shift copies the sign bit."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
