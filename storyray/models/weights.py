"""Copies, flattens and names trainable parameters. With LoRA they are a hundredth of a network."""

import copy
import hashlib
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)

_DIGESTED = 1024  # elements of each tensor


def trainable(network: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def frozen(network: nn.Module) -> list[Tensor]:
    return [p for p in network.parameters() if not p.requires_grad]


@torch.no_grad()
def assign(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Copies `values` into `parameters`. A name that only one of them has raises KeyError."""
    if unmatched := parameters.keys() ^ values.keys():
        raise KeyError(min(unmatched))
    for name, parameter in parameters.items():
        parameter.copy_(values[name].view_as(parameter))


def flatten_weights(network: nn.Module) -> Tensor:
    """Returns the trainable weights as one CPU tensor, which Ray sends faster than a state dict."""
    return torch.cat([p.detach().flatten() for p in trainable(network).values()]).cpu()


def copy_sharing_frozen(network: Network) -> Network:
    """Returns a copy of the network that shares its frozen parameters."""
    return copy.deepcopy(network, {id(p): p for p in frozen(network)})


def weights_digest(parameters: Iterable[Tensor]) -> bytes:
    """Hashes evenly spaced elements of each tensor, which is quick at any size."""
    digest = hashlib.sha256()
    for parameter in parameters:
        flat = parameter.detach().flatten()
        digest.update(flat[:: 1 + len(flat) // _DIGESTED].cpu().numpy().tobytes())
    return digest.digest()


def add_prefix(part: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns `state` with `part` and a dot before each key, to nest it in a flat state dict."""
    return {f"{part}.{key}": value for key, value in state.items()}


def strip_prefix(part: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the entries that `add_prefix` nested under `part`, with their original keys."""
    prefix = f"{part}."
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
