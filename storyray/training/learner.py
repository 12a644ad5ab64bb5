"""A network with its optimiser."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from storyray.errors import diverged
from storyray.models.weights import assign, learned
from storyray.training.team import Team

_MAX_GRADIENT_NORM = 1.0
_ENCODER = "reader.encoder."


def pretraining_rate(peak: float, step: int, steps: int) -> float:
    """Up over the first 3% of the steps, level until half way, then down to zero."""
    return peak * min((step + 1) / (0.03 * steps), 1.0, 2 * (1 - step / steps))


class Learner:
    def __init__(
        self, network: nn.Module, team: Team, weight_decay: float = 0.0, encoder_rate: float = 1.0
    ) -> None:
        """A discriminator's pretrained encoder learns at `encoder_rate` times the rest's rate."""
        self.network = network.to(team.device)
        self.forward = team.replicate(self.network)
        self._team = team
        named = learned(network).items()
        parameters = [p for name, p in named if not name.startswith(_ENCODER)]
        encoder = [p for name, p in named if name.startswith(_ENCODER)]
        self._rates = (1.0, 1.0, encoder_rate)
        self._optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay},
                {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
                {"params": encoder, "weight_decay": 0.0},
            ],
            betas=(0.9, 0.98),
            fused=True,
        )

    def update(self, loss: Tensor, learning_rate: float) -> float:
        """Descends on the team's sum of `loss`, and returns the gradient's norm."""
        self._optimizer.zero_grad()
        torch.autograd.backward(loss * self._team.size)  # DDP takes the mean
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise diverged("a gradient")
        for group, share in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = share * learning_rate
        self._optimizer.step()
        return float(norm)

    def state_dict(self) -> dict[str, Tensor]:
        weights, moments = learned(self.network), moments_of(self._optimizer)
        return under("network", weights) | under("optimizer", moments)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        assign(learned(self.network), within("network", state))
        load_moments(self._optimizer, within("optimizer", state))


def moments_of(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """An optimiser's state as named tensors, which need no pickle."""
    return {
        f"{index}.{name}": value
        for index, moments in optimizer.state_dict()["state"].items()
        for name, value in moments.items()
    }


def load_moments(optimizer: torch.optim.Optimizer, state: Mapping[str, Tensor]) -> None:
    moments: dict[int, dict[str, Tensor]] = {}
    for key, value in state.items():
        index, name = key.split(".")
        moments.setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def under(part: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state` as one part of a flat state."""
    return {f"{part}.{key}": value for key, value in state.items()}


def within(part: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries of one part of a flat state, under their own names."""
    prefix = f"{part}."
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }
