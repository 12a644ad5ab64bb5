"""Groups decoder rows by context, so that attention is batched without copying any context."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowGroups:
    """Maps N decoder rows to and from a padded grid of [contexts, width]."""

    contexts: int
    context: Tensor  # [N], the index of each row's context, ascending
    width: int = 1  # the most rows that one context has
    slots: Tensor | None = None  # [N], each row's index in the flattened grid; None if it is full

    @classmethod
    def of(cls, contexts: int, context: Tensor) -> "RowGroups":
        row = torch.arange(len(context), device=context.device)
        rank = row - torch.searchsorted(context, context)
        width = int(rank.max()) + 1
        return cls(contexts, context, width, context * width + rank)

    def select(self, rows: Tensor) -> "RowGroups":
        """Returns the groups after `DecoderState.select(rows)`."""
        context = self.context.index_select(0, rows.flatten())
        if rows.dim() == 2 and len(rows) == self.contexts:
            return RowGroups(self.contexts, context, rows.shape[1])
        return RowGroups.of(self.contexts, context)

    def grid(self, rows: Tensor) -> Tensor:
        """Reshapes [N, ...] to [contexts, width, ...], with zeros in the empty slots."""
        if self.slots is not None:
            empty = rows.new_zeros(self.contexts * self.width, *rows.shape[1:])
            rows = empty.index_copy_(0, self.slots, rows)
        return torch.unflatten(rows, 0, (self.contexts, self.width))

    def rows(self, grid: Tensor) -> Tensor:
        rows = grid.flatten(0, 1)
        return rows if self.slots is None else rows.index_select(0, self.slots)
