"""A network with its optimiser."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from storyray.errors import StoryrayError, diverged
from storyray.models.weights import assign, digest_of, frozen, learned
from storyray.training.team import Team

_MAX_GRADIENT_NORM = 1.0


def pretraining_rate(peak: float, step: int, steps: int) -> float:
    """Up over the first 3% of the steps, level until half way, then down to zero."""
    return peak * min((step + 1) / (0.03 * steps), 1.0, 2 * (1 - step / steps))


class Learner:
    def __init__(
        self,
        network: nn.Module,
        team: Team,
        weight_decay: float = 0.0,
        slow: Collection[Tensor] = (),
        slow_rate: float = 1.0,
    ) -> None:
        """The `slow` parameters learn at `slow_rate` times the rest's rate."""
        self.network = network.to(team.device)
        self.forward = team.replicate(self.network)
        self._team, self._rates = team, (1.0, 1.0, slow_rate)
        # Frozen weights are in no checkpoint, so a resumed run must be given the same ones.
        self._frozen = torch.tensor(list(digest_of(frozen(network))), dtype=torch.uint8)
        every, slow = learned(network).values(), set(slow)
        parameters = [p for p in every if p not in slow]
        self._optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay},
                {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
                {"params": [p for p in every if p in slow], "weight_decay": 0.0},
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
        return under("network", weights) | under("optimizer", moments) | {"frozen": self._frozen}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if not torch.equal(state.get("frozen", self._frozen), self._frozen):
            raise StoryrayError(
                "A pretrained model has other weights than when this run began. Put those back, or "
                "start again with another --out."
            )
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
