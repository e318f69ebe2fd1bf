"""Which way a product goes: by kernels that touch only kept weights, or by a dense copy and the vendor's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from .interface import Matrix, ProductKind, SparseProducts
from .selection import backend_for, forced_backend

# Process-wide, like the backend: backward may run on another thread.
_forced: str | None = None


@contextmanager
def route(name: Literal["sparse", "dense"]) -> Iterator[None]:
    """Force how products and embedding lookups run, in every thread, while the block runs.

    "sparse" touches only kept weights, and needs the "cpu" backend. "dense" scatters each weight into a
    short-lived copy for the vendor's kernel. By default the backend chooses.
    """
    global _forced
    if name not in ("sparse", "dense"):
        raise ValueError(f"unknown route {name!r}: choose 'sparse' or 'dense'")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def is_forced() -> bool:
    """Whether a `route` or a `backend` block is running."""
    return _forced is not None or forced_backend() is not None


def product_kernels(device: torch.device) -> SparseProducts | None:
    """The device's backend, if it has products of its own."""
    kernels: Any = backend_for(device)
    if hasattr(kernels, "multiply"):
        return kernels
    if _forced == "sparse":
        raise RuntimeError(
            f"route('sparse') needs the 'cpu' backend, which is not the one in use on {device}"
        )
    return None


def sparse_kernels(device: torch.device) -> SparseProducts | None:
    """The device's sparse kernels, unless it has none or the dense route is forced."""
    return None if _forced == "dense" else product_kernels(device)


def takes_sparse_route(
    kernels: SparseProducts, matrix: Matrix, dtype: torch.dtype, tokens: int, kind: ProductKind
) -> bool:
    return kernels.sparse_pays(matrix, dtype, tokens, kind) if _forced is None else _forced == "sparse"
