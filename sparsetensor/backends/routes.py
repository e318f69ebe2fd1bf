"""Which way a product goes: by kernels that touch only kept weights, or by a dense copy and the vendor's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from .interface import Positions, SparseProducts
from .selection import backend_for

# The sparse route is taken while `kept + _EDGE_COST * (rows + columns)` is at most this share of
# `rows * columns`. Only shape, density and dtype count, so that every rank and run chooses alike.
# docs/performance.md has the measurements.
_BREAK_EVEN = {torch.float64: 0.6, torch.float32: 0.6, torch.float16: 0.6, torch.bfloat16: 0.12}
_EDGE_COST = 4
# oneDNN's convolutions are a faster rival than the GEMM is.
_CONVOLUTION_BREAK_EVEN = 0.25

# Process-wide, like the backend: backward may run on another thread.
_forced: str | None = None


@contextmanager
def route(name: Literal["sparse", "dense"]) -> Iterator[None]:
    """Force how products and embedding lookups run, in every thread, while the block runs.

    "sparse" touches only kept weights, and needs the "cpu" backend. "dense" scatters each weight into a
    short-lived copy for the vendor's kernel. By default a rule on density, shape and dtype chooses.
    """
    global _forced
    if name not in ("sparse", "dense"):
        raise ValueError(f"unknown route {name!r}: choose 'sparse' or 'dense'")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def sparse_kernels(device: torch.device) -> SparseProducts | None:
    """The device's sparse kernels, unless it has none or the dense route is forced."""
    kernels: Any = backend_for(device)
    if _forced != "dense" and hasattr(kernels, "multiply"):
        return kernels
    if _forced == "sparse":
        raise RuntimeError(
            f"route('sparse') needs the 'cpu' backend, which is not the one in use on {device}"
        )
    return None


def sparse_pays(
    positions: Positions, rows: int, columns: int, dtype: torch.dtype, convolution: bool = False
) -> bool:
    cost = positions.nnz / positions.numel + _EDGE_COST * (rows + columns) / (rows * columns)
    return _forced == "sparse" or cost <= min(
        _BREAK_EVEN[dtype], _CONVOLUTION_BREAK_EVEN if convolution else 1
    )
