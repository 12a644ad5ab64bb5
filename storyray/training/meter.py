"""Accumulates training metrics between one logged row and the next."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from storyray.training.data_parallel import DistContext


class Mean(NamedTuple):
    """A metric as a sum and a count, so that steps and ranks can be averaged exactly."""

    total: float | Tensor
    size: float | Tensor = 1


class Meter:
    """Running sums of metrics. Tensors stay on their device until `read`, so adding never syncs.

    Every rank must add the same names, because `read` sums them across ranks.
    """

    def __init__(self, dist: DistContext) -> None:
        self._dist = dist
        self._sums: dict[str, Mean] = {}

    def add(self, name: str, total: float | Tensor, size: float | Tensor = 1) -> None:
        """The logged value will be the sum of the totals over the sum of the sizes."""
        total = total.detach().double() if isinstance(total, Tensor) else total
        so_far = self._sums.get(name, Mean(0.0, 0))
        self._sums[name] = Mean(so_far.total + total, so_far.size + size)

    def update(self, metrics: Mapping[str, Mean]) -> None:
        for name, mean in metrics.items():
            self.add(name, *mean)

    def add_seconds(self, name: str, seconds: float) -> None:
        """Adds to `seconds/name`, which is logged as the time in one step of one rank."""
        self.add(f"seconds/{name}", seconds, size=0)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add_seconds(name, time.perf_counter() - start)

    def read(self, steps: int = 1) -> dict[str, float]:
        """Returns the means over all ranks of the `steps` since the last reading, and resets."""
        names, dist = sorted(self._sums), self._dist
        parts = (part for name in names for part in self._sums.pop(name))
        local = torch.stack(
            [torch.as_tensor(x, dtype=torch.float64).to(dist.device) for x in parts]
        )
        return {
            name: total / (steps * dist.world_size if name.startswith("seconds/") else size)
            for name, (total, size) in zip(
                names, dist.all_reduce(local).view(-1, 2).tolist(), strict=True
            )
        }
