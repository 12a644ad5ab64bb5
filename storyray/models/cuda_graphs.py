"""CUDA graphs for functions whose shapes follow from their arguments' shapes."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_GRAPHS = 32


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class GraphCache:
    """An LRU cache of CUDA graphs. A graph runs a rollout's thousands of kernels as one launch.

    A graph reads weights by address, so they must be updated in place.
    """

    def __init__(self) -> None:
        self._captures: dict[Hashable, _Capture] = {}
        # Graphs can share memory, because each one's outputs are copied before the next one runs.
        self._pool = torch.cuda.graph_pool_handle()

    def run(
        self, function: Callable[..., Sequence[Tensor]], settings: Hashable, *inputs: Tensor
    ) -> Sequence[Tensor]:
        """Returns `function(*inputs)`. `settings` must hold everything else that it depends on."""
        key = (settings, *(tensor.shape for tensor in inputs))
        capture = self._captures.pop(key, None) or self._capture(function, inputs)
        self._captures[key] = capture
        if len(self._captures) > _MAX_GRAPHS:
            del self._captures[next(iter(self._captures))]
        for slot, tensor in zip(capture.inputs, inputs, strict=True):
            slot.copy_(tensor)
        capture.graph.replay()
        return [tensor.clone() for tensor in capture.outputs]

    def _capture(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> _Capture:
        slots = [tensor.clone() for tensor in inputs]
        function(*slots)  # libraries set themselves up on a first call, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # if the collector freed an old graph now, CUDA would void this capture
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                outputs = function(*slots)
        finally:
            gc.enable()
        return _Capture(graph, slots, outputs)
