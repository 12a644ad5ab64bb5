"""A network with its optimiser, and the learning-rate schedule of pre-training."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from storyray.errors import StoryrayError, diverged
from storyray.models.weights import (
    add_prefix,
    assign,
    frozen,
    strip_prefix,
    trainable,
    weights_digest,
)
from storyray.training.data_parallel import DistContext

_MAX_GRADIENT_NORM = 1.0


def warmup_stable_decay(peak: float, step: int, steps: int) -> float:
    """The learning rate: a linear warm-up over 3% of the steps, and decay over the last half."""
    return peak * min((step + 1) / (0.03 * steps), 1.0, 2 * (1 - step / steps))


class TrainState:
    """A network, its DDP wrapper (`forward`) and its AdamW optimiser."""

    def __init__(
        self,
        network: nn.Module,
        dist: DistContext,
        weight_decay: float = 0.0,
        slow: Collection[Tensor] = (),
        slow_rate: float = 1.0,
    ) -> None:
        """The `slow` parameters learn at `slow_rate` times the learning rate of the rest."""
        self.network = network.to(dist.device)
        self.forward = dist.wrap_ddp(self.network)
        self._dist, self._rate_scales = dist, (1.0, 1.0, slow_rate)
        # Frozen weights are in no checkpoint, so a resumed run must be given the same ones.
        self._frozen = torch.tensor(list(weights_digest(frozen(network))), dtype=torch.uint8)
        parameters, slow = trainable(network).values(), set(slow)
        normal = [p for p in parameters if p not in slow]
        self._optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in normal if p.dim() > 1], "weight_decay": weight_decay},
                {"params": [p for p in normal if p.dim() <= 1], "weight_decay": 0.0},
                {"params": [p for p in parameters if p in slow], "weight_decay": 0.0},
            ],
            betas=(0.9, 0.98),
            fused=True,
        )

    def update(self, loss: Tensor, learning_rate: float) -> Tensor:
        """Takes an optimiser step on all ranks' summed `loss`, and returns the gradient norm."""
        self._optimizer.zero_grad()
        torch.autograd.backward(loss * self._dist.world_size)  # DDP takes the mean
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise diverged("a gradient")
        for group, scale in zip(self._optimizer.param_groups, self._rate_scales, strict=True):
            group["lr"] = scale * learning_rate
        self._optimizer.step()
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        weights, moments = trainable(self.network), optimizer_state(self._optimizer)
        return (
            add_prefix("network", weights)
            | add_prefix("optimizer", moments)
            | {"frozen": self._frozen}
        )

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if not torch.equal(state.get("frozen", self._frozen), self._frozen):
            raise StoryrayError(
                "A pretrained model has other weights than when this run began. Put those back, or "
                "start again with another --out."
            )
        assign(trainable(self.network), strip_prefix("network", state))
        load_optimizer_state(self._optimizer, strip_prefix("optimizer", state))


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Returns an optimiser's state as named tensors, which need no pickle."""
    return {
        f"{index}.{name}": value
        for index, moments in optimizer.state_dict()["state"].items()
        for name, value in moments.items()
    }


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: Mapping[str, Tensor]) -> None:
    moments: dict[int, dict[str, Tensor]] = {}
    for key, value in state.items():
        index, name = key.split(".")
        moments.setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
