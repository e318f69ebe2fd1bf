"""The choice of a product's route: sparse kernels, or a dense copy and the vendor's kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast

import torch

from .interface import Matrix, ProductKind, SparseLookups, SparseProducts
from .overrides import Choices, Route, forced_choices, forcing
from .selection import backend_for


@contextmanager
def route(name: Literal["sparse", "dense"]) -> Iterator[None]:
    """Force how products and embedding lookups run, in this thread, while a `with` block runs.

    By default, a CPU takes the sparse route for embeddings and for each product that it estimates to be
    faster that way, and a GPU takes the sparse route for products of a few tokens. Both routes give the same
    results up to rounding. Blocks may nest.

    The backward pass chooses its route separately, so call `backward()` inside the block too. The block then
    also applies on autograd's threads.

    Args:
        name: "sparse" uses kernels that read the packed weight directly. A call that has no such kernel still
            takes the dense route. On a GPU, that includes embedding lookups and the backward pass of a
            trainable weight. "dense" scatters each weight into a short-lived dense copy, and runs torch's
            usual kernel on the copy.

    Raises:
        ValueError: The name is neither of these.
        RuntimeError: A product inside a "sparse" block runs on the "torch" backend.

    Example:
        >>> layer = st.sparsify(nn.Linear(64, 64), {"weight": torch.rand(64, 64) < 0.1})
        >>> with st.route("dense"):
        ...     layer(torch.randn(8, 64)).sum().backward()
        >>> layer.weight.grad.nnz == layer.weight.nnz
        True
    """
    if name not in list(Route):
        raise ValueError(f"unknown route {name!r}: choose 'sparse' or 'dense'")
    with forcing(Choices(route=Route(name))):
        yield


def product_kernels(device: torch.device) -> SparseProducts | None:
    """Return the device's sparse products. If it has none, return None, or raise under `route("sparse")`."""
    if hasattr(kernels := backend_for(device), "multiply"):
        return cast(SparseProducts, kernels)
    if forced_choices().route is Route.SPARSE:
        raise RuntimeError(
            f"route('sparse') needs the 'cpu' or the 'triton' backend, but {device} is using 'torch'. "
            "Remove the route('sparse') block, or use one of those backends"
        )
    return None


def product_kernels_unless_dense(device: torch.device) -> SparseProducts | None:
    """Return `product_kernels`, or None while the dense route is forced."""
    return None if forced_choices().route is Route.DENSE else product_kernels(device)


def lookup_kernels(device: torch.device) -> SparseLookups | None:
    """Return the device's sparse lookups, or None if it has none or the dense route is forced."""
    kernels = product_kernels_unless_dense(device)
    return cast(SparseLookups, kernels) if hasattr(kernels, "look_up") else None


def takes_sparse_route(
    kernels: SparseProducts,
    matrix: Matrix,
    dtype: torch.dtype,
    tokens: int,
    kind: ProductKind,
    *,
    transposed: bool,
) -> bool:
    """Return whether a product takes the sparse route: as forced, or else as the backend estimates."""
    if (forced := forced_choices().route) is not None:
        return forced is Route.SPARSE
    return kernels.sparse_pays(matrix, dtype, tokens, kind, transposed=transposed)
