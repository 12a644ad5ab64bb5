"""The parameters that training changes. Under LoRA they are a hundredth of a network."""

import copy
import hashlib
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)

_DIGESTED = 1024  # numbers of each tensor


def trainable(network: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in network.named_parameters() if each.requires_grad}


def frozen(network: nn.Module) -> list[Tensor]:
    return [each for each in network.parameters() if not each.requires_grad]


@torch.no_grad()
def assign(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """In place. A name that only one side has is an error."""
    if odd := parameters.keys() ^ values.keys():
        raise KeyError(min(odd))
    for name, parameter in parameters.items():
        parameter.copy_(values[name].view_as(parameter))


def flatten_weights(network: nn.Module) -> Tensor:
    """All that is learned in one buffer on the host, which travels far faster than a state dict."""
    return torch.cat([each.detach().flatten() for each in trainable(network).values()]).cpu()


def copy_sharing_frozen(network: Network) -> Network:
    """A copy that training will leave behind. It shares what is frozen."""
    return copy.deepcopy(network, {id(each): each for each in frozen(network)})


def weights_digest(parameters: Iterable[Tensor]) -> bytes:
    """Of numbers from all over each tensor, which is instant at any size."""
    digest = hashlib.sha256()
    for parameter in parameters:
        numbers = parameter.detach().flatten()
        digest.update(numbers[:: 1 + len(numbers) // _DIGESTED].cpu().numpy().tobytes())
    return digest.digest()


def add_prefix(part: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state` as one part of a flat state."""
    return {f"{part}.{key}": value for key, value in state.items()}


def strip_prefix(part: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries of one part of a flat state, under their own names."""
    prefix = f"{part}."
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }
