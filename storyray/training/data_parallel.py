"""Data parallelism: the ranks that share each update."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Rows = TypeVar("Rows", Tensor, np.ndarray)


@dataclass(frozen=True)
class DistContext:
    """One rank's view of the process group. Each rank draws the whole batch and takes its shard."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, rows: Rows) -> Rows:
        return rows[self.rank :: self.world_size]

    def all_reduce(self, values: Tensor) -> Tensor:
        """Returns the sum of `values` over all ranks. Every rank must call it."""
        if self.world_size > 1:
            values = values.to(self.device, copy=True)
            torch.distributed.all_reduce(values)
        return values

    def gather(self, shard: Tensor, rows: int) -> Tensor:
        """Undoes `shard`, for a tensor of `rows` rows. Every rank must call it."""
        whole = shard.new_zeros(rows, *shard.shape[1:])
        self.shard(whole).copy_(shard)
        return self.all_reduce(whole).to(shard.device)

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1)).item()

    def wrap_ddp(self, network: nn.Module) -> nn.Module:
        """Returns `network` with its gradients averaged over the ranks."""
        if self.world_size == 1:
            return network
        # Searching for unused parameters also stops DDP from reordering its buckets after the
        # first step, which would make a resumed run add gradients up in another order.
        return DistributedDataParallel(
            network, broadcast_buffers=False, find_unused_parameters=True
        )
