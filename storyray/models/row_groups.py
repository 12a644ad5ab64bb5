"""Rows meet their contexts in a grid, so that no context is copied for the rows that read it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowGroups:
    contexts: int
    context: Tensor  # [N], each row's, ascending
    width: int = 1
    """The most rows that one context has."""
    seats: Tensor | None = None
    """Each row's place in the flattened [contexts, width] grid, [N]; None when the rows fill it."""

    @classmethod
    def of(cls, contexts: int, context: Tensor) -> "RowGroups":
        row = torch.arange(len(context), device=context.device)
        rank = row - torch.searchsorted(context, context)
        width = int(rank.max()) + 1
        return cls(contexts, context, width, context * width + rank)

    def select(self, rows: Tensor) -> "RowGroups":
        """As `DecoderState.select`."""
        context = self.context.index_select(0, rows.flatten())
        if rows.dim() == 2 and len(rows) == self.contexts:
            return RowGroups(self.contexts, context, rows.shape[1])
        return RowGroups.of(self.contexts, context)

    def grid(self, rows: Tensor) -> Tensor:
        """[N, ...] to [contexts, width, ...], with zeros in the empty seats."""
        if self.seats is not None:
            empty = rows.new_zeros(self.contexts * self.width, *rows.shape[1:])
            rows = empty.index_copy_(0, self.seats, rows)
        return torch.unflatten(rows, 0, (self.contexts, self.width))

    def rows(self, grid: Tensor) -> Tensor:
        rows = grid.flatten(0, 1)
        return rows if self.seats is None else rows.index_select(0, self.seats)
