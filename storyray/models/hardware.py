"""The choices that depend on the device: precision, chunk sizes and the matrix library."""

import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# MKL, behind torch's float32 products, takes a slow path on AMD processors. oneDNN does not.
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")

ROW_MULTIPLE = 16
"""Rows are padded to a multiple of this, because oneDNN compiles and keeps a kernel for each shape.
A new shape at every step costs time, and the kernels pin gigabytes of freed memory between them."""

LOG2_E = math.log2(math.e)
"""Large softmaxes use `exp2`, because MKL's `exp` is up to 80 times slower where it underflows,
as it does for every banned token."""


@dataclass(frozen=True)
class Hardware:
    """How to run inference on one device. Every combination of values works on every device."""

    device: torch.device
    dtype: torch.dtype
    merge: bool
    """Whether the trie merges equal prefixes and drops finished ones. That saves most of the work,
    but shapes then depend on values, which costs a GPU a host synchronisation for each token."""
    tile_rows: int
    """Rows of logits that exist at one time."""
    chunk_branches: int
    """Branches that are decoded or scored at one time."""
    cache_bytes: int
    """The budget for a transformer's KV cache, if every branch ran to the length limit."""

    @classmethod
    def detect(
        cls, device: torch.device | str | None = None, precision: str = "auto"
    ) -> "Hardware":
        """Returns the fastest settings for `device`, which by default is a GPU if there is one."""
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if precision == "auto":
            precision = "bfloat16" if _fast_at_bfloat16(device) else "float32"
        dtype = {"bfloat16": torch.bfloat16, "float32": torch.float32}[precision]
        if device.type == "cuda":
            return cls(
                device, dtype, False, tile_rows=2**15, chunk_branches=2**15, cache_bytes=2**32
            )
        return cls(device, dtype, True, tile_rows=256, chunk_branches=2**13, cache_bytes=2**30)

    @property
    def captures_graphs(self) -> bool:
        return self.device.type == "cuda" and not self.merge

    def autocast(self) -> torch.autocast:
        """Returns the mixed precision for training, in which the weights stay float32."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`, through oneDNN where that is faster."""
    if not _uses_onednn(weight):
        return F.linear(inputs, weight, bias)
    rows = inputs.flatten(0, -2)
    padding = -len(rows) % ROW_MULTIPLE
    padded = F.pad(rows, (0, 0, 0, padding)) if padding else rows
    product: Tensor = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
    return product[: len(rows)].view(*inputs.shape[:-1], product.shape[1])


def packed_dense(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """Returns `dense` with its weight packed once, for many products of about `rows` rows."""
    if _uses_onednn(weight):
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda inputs: dense(inputs, weight, bias)


def _uses_onednn(weight: Tensor) -> bool:
    # The operator has no gradient, and refuses bfloat16 on processors that would emulate it.
    return (
        _ONEDNN
        and weight.device.type == "cpu"
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and _fast_at_bfloat16(weight.device))
        )
    )


def _fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Processors with AMX report this too. Plain AVX-512 only emulates bfloat16, and slowly.
    return torch.cpu._is_avx512_bf16_supported()
