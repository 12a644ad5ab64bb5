"""A prefix-sharing KV cache, as an attention implementation for `transformers`.

Every layer but attention treats each token alone. So the model is given the M distinct tokens as
one packed row with no padding, and a layout tells its attention which tokens each one sees.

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
    """The layout for N whole texts. Texts with the same prefix share its tokens."""

    tokens: Tensor  # [N, L], each cell's index among the M packed tokens
    cells: Tensor  # [M], each packed token's index in the flattened [N, L]
    cache: list[KeyValues] | None = None  # if given, each layer appends its keys and values
    distances: Tensor | None = None
    """[N, L, L]: how far back in a query's text each key is, or below 0 if it is not in that text.
    None means that each row is one text."""

    def merged(self, groups: Tensor, lengths: Tensor) -> "PrefillLayout":
        """Makes each group of texts one row, if attention is cheaper so. `groups` [N] ascend.

        A context's endings then attend to one copy of it, and not to a copy each.
        """
        packed, columns = len(self.cells), torch.arange(self.tokens.shape[1]).to(lengths)
        in_text = self.tokens.gather(1, torch.minimum(columns, lengths[:, None] - 1))
        members, member = (groups[:, None] * packed + in_text).unique(return_inverse=True)
        rows = RowGroups.of(int(groups[-1]) + 1, members // packed)
        if rows.contexts * rows.width**2 >= self.tokens.numel() * len(columns) / 2:
            return self
        assert rows.slots is not None
        slots, present = rows.slots[member], columns < lengths[:, None]
        query, key = (slots[:, :, None], slots[:, None] % rows.width)
        seen = present[:, :, None] & (columns[:, None] >= columns)
        distances = torch.eye(rows.width).to(lengths).repeat(rows.contexts, 1) - 1
        query, key, back = torch.broadcast_tensors(query, key, columns[:, None] - columns)
        distances[query[seen], key[seen]] = back[seen]
        cells, distances = (
            slots.flatten()[self.cells],
            distances.view(rows.contexts, rows.width, -1),
        )
        return PrefillLayout(rows.grid(members % packed), cells, None, distances)

    def attend(self, *parts: Tensor, scale: float, window: int | None) -> Tensor:
        """Returns causal attention's output for queries, keys and values, each [M, heads, D]."""
        queries, keys, values = (
            part.index_select(0, self.tokens.flatten())
            .unflatten(0, self.tokens.shape)
            .transpose(1, 2)
            for part in parts
        )
        if self.cache is not None:
            self.cache.append(KeyValues(keys.contiguous(), values.contiguous()))
        visible, length = None, self.tokens.shape[1]
        if self.distances is not None:
            visible = ((self.distances >= 0) & (self.distances < (window or length)))[:, None]
        elif window is not None and window < length:
            visible = queries.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        # A CPU's bfloat16 kernel is several times slower than its float32 one.
        grid = [part.float() if part.is_cpu else part for part in (queries, keys, values)]
        with torch.autocast("cpu", enabled=False):
            output = F.scaled_dot_product_attention(
                grid[0],
                grid[1],
                grid[2],
                visible,
                is_causal=visible is None,
                scale=scale,
                enable_gqa=True,
            )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.cells).to(values.dtype)


@dataclass(frozen=True)
class TreeKVCache:
    """The layout for decoding one token in each of N rows.

    A token is cached once, however many rows descend from it. A row attends to its context's cache
    in place, and gathers its ending's cache one layer at a time. One softmax spans the two.
    """

    shared: list[KeyValues]  # of the contexts
    lengths: Tensor  # [contexts]
    groups: RowGroups
    paths: Tensor  # [N, t], the index of each token of a row's ending among the rows of all `steps`
    steps: tuple[list[KeyValues], ...] = ()
    """For each step, each layer's cache of the one token that it read for each of its rows."""

    def extended(self) -> "TreeKVCache":
        """Returns the cache with an empty step at its end, which `attend` fills."""
        start = sum(len(step[0].keys) for step in self.steps)
        indices = torch.arange(start, start + len(self.paths), device=self.paths.device)
        paths = torch.cat([self.paths, indices[:, None]], dim=1)
        return replace(self, paths=paths, steps=(*self.steps, []))

    def select(self, rows: Tensor) -> "TreeKVCache":
        """Keeps, repeats or drops rows, without moving any keys or values."""
        return replace(self, groups=self.groups.select(rows), paths=self.paths[rows.flatten()])

    def attend(self, *parts: Tensor, scale: float, window: int | None) -> Tensor:
        queries, keys, values = parts
        layer = len(self.steps[-1])
        # Copied, since a view would keep alive the queries that some models make with them.
        self.steps[-1].append(KeyValues(keys[:, :, None].clone(), values[:, :, None].clone()))
        shared, own = self.shared[layer], self._gather_endings(layer)
        queries = torch.unflatten(queries * scale, 1, (keys.shape[1], -1))  # [N, G, R, D]
        sizes = [shared.keys.shape[2], own.keys.shape[2]]
        scores = torch.cat([self._matmul(queries, shared.keys.mT), queries @ own.keys.mT], dim=3)
        scores.masked_fill_(self._masked(sizes[0], sizes[1], window)[:, None, None], -torch.inf)
        on_context, on_ending = scores.float().softmax(3).to(values.dtype).split(sizes, dim=3)
        return torch.flatten(self._matmul(on_context, shared.values) + on_ending @ own.values, 1, 2)

    def _gather_endings(self, layer: int) -> KeyValues:
        cached = [step[layer] for step in self.steps]
        heads = torch.arange(cached[0].keys.shape[1], device=self.paths.device)
        indices = self.paths[:, None] * len(heads) + heads[:, None]  # [N, G, t]
        keys, values = torch.cat([c.keys for c in cached]), torch.cat([c.values for c in cached])
        return KeyValues(*(F.embedding(indices, part.flatten(0, 2)) for part in (keys, values)))

    def _matmul(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies each of `rows` [N, G, R, a] by its context's matrices [contexts, G, a, b]."""
        grid = self.groups.grid(rows).transpose(1, 2)
        product = (grid.flatten(2, 3) @ matrices).view(*grid.shape[:4], -1)
        return self.groups.rows(product.transpose(1, 2))

    def _masked(self, shared: int, own: int, window: int | None) -> Tensor:
        """Returns a mask [N, shared + own] of padding, and of tokens outside a sliding window."""
        lengths = self.lengths[self.groups.context, None]
        column = torch.arange(shared + own, device=lengths.device)
        masked = (column >= lengths) & (column < shared)
        if window is not None:
            positions = torch.where(column < shared, column, column - shared + lengths)
            masked |= positions < lengths + own - window
        return masked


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
    """Replaces a layer's mask with its sliding window, which some families pass no other way."""
    return local_size


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _window)
