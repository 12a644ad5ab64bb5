"""Attention for texts that share their beginnings, plugged into a `transformers` model.

All of a transformer but attention works on each token alone. So the model is given the distinct
tokens as one row of M, with no padding, and a layout tells its attention who sees whom.

Shapes: G key-value heads, R query heads for each of them, D the width of a head, L a text's tokens.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from storyray.models.row_groups import RowGroups

IMPLEMENTATION = "storyray"


@dataclass(frozen=True)
class KeyValues:
    """One layer's keys and values, each [rows, G, tokens, D]."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class PrefillLayout:
    """Whole texts at once. Those that have the same context hold its tokens once between them."""

    tokens: Tensor  # [N, L], each cell's place among the M
    cells: Tensor  # [M], each token's place in the flattened [N, L]
    kept: list[KeyValues] | None = None
    """A list here is filled with each layer's cache."""

    def attend(self, *parts: Tensor, scale: float, window: int | None) -> Tensor:
        """Queries, keys and values [M, heads, D], to what each query reads."""
        queries, keys, values = (
            part.index_select(0, self.tokens.flatten())
            .unflatten(0, self.tokens.shape)
            .transpose(1, 2)
            for part in parts
        )
        if self.kept is not None:
            self.kept.append(KeyValues(keys.contiguous(), values.contiguous()))
        visible, length = None, self.tokens.shape[1]
        if window is not None and window < length:
            visible = queries.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        read = F.scaled_dot_product_attention(
            queries, keys, values, visible, is_causal=visible is None, scale=scale, enable_gqa=True
        )
        return read.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)


@dataclass(frozen=True)
class TreeKVCache:
    """One more token for each of N rows. Each token is cached once, however many rows descend from
    it: a row reads its context's cache where that lies, and gathers its ending's a layer at a time.
    One softmax spans the two."""

    shared: list[KeyValues]  # of the contexts
    lengths: Tensor  # [contexts]
    row_groups: RowGroups
    paths: Tensor  # [N, t], where each token of a row's ending is among the rows of all `steps`
    steps: tuple[list[KeyValues], ...] = ()
    """For each step, each layer's cache of the one token that it read for each of its rows."""

    def extended(self) -> "TreeKVCache":
        """With room for the next step, which `attend` fills."""
        start = sum(len(step[0].keys) for step in self.steps)
        places = torch.arange(start, start + len(self.paths), device=self.paths.device)
        paths = torch.cat([self.paths, places[:, None]], dim=1)
        return replace(self, paths=paths, steps=(*self.steps, []))

    def select(self, rows: Tensor) -> "TreeKVCache":
        """As `DecoderState.select`. No cache moves."""
        return replace(
            self, row_groups=self.row_groups.select(rows), paths=self.paths[rows.flatten()]
        )

    def attend(self, *parts: Tensor, scale: float, window: int | None) -> Tensor:
        queries, keys, values = parts
        layer = len(self.steps[-1])
        # Copied, since a view would keep alive the queries that some models make with them.
        self.steps[-1].append(KeyValues(keys[:, :, None].clone(), values[:, :, None].clone()))
        shared, own = self.shared[layer], self._endings(layer)
        queries = torch.unflatten(queries * scale, 1, (keys.shape[1], -1))  # [N, G, R, D]
        sizes = [shared.keys.shape[2], own.keys.shape[2]]
        scores = torch.cat([self._times(queries, shared.keys.mT), queries @ own.keys.mT], dim=3)
        scores.masked_fill_(self._hidden(sizes[0], sizes[1], window)[:, None, None], -torch.inf)
        far, near = scores.float().softmax(3).to(values.dtype).split(sizes, dim=3)
        return torch.flatten(self._times(far, shared.values) + near @ own.values, 1, 2)

    def _endings(self, layer: int) -> KeyValues:
        cached = [step[layer] for step in self.steps]
        heads = torch.arange(cached[0].keys.shape[1], device=self.paths.device)
        places = self.paths[:, None] * len(heads) + heads[:, None]  # [N, G, t]
        keys, values = torch.cat([c.keys for c in cached]), torch.cat([c.values for c in cached])
        return KeyValues(*(F.embedding(places, each.flatten(0, 2)) for each in (keys, values)))

    def _times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each of `rows` [N, G, R, a] times its context's `matrices` [contexts, G, a, b]."""
        grid = self.row_groups.grid(rows).transpose(1, 2)
        product = (grid.flatten(2, 3) @ matrices).view(*grid.shape[:4], -1)
        return self.row_groups.rows(product.transpose(1, 2))

    def _hidden(self, shared: int, own: int, window: int | None) -> Tensor:
        """[N, shared + own]: a context's padding, and whatever a sliding window has left."""
        lengths = self.lengths[self.row_groups.context, None]
        column = torch.arange(shared + own, device=lengths.device)
        hidden = (column >= lengths) & (column < shared)
        if window is not None:
            places = torch.where(column < shared, column, column - shared + lengths)
            hidden |= places < lengths + own - window
        return hidden


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    *,
    layout: PrefillLayout | TreeKVCache,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if any(others.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("this attention has terms beyond the scaled dot product")
    parts = (part[0].transpose(0, 1) for part in (query, key, value))
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return layout.attend(*parts, scale=scale, window=attention_mask)[None], None


def _window(*, local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for a layer's mask. In some families only the mask knows of a sliding window."""
    return local_size


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _window)
