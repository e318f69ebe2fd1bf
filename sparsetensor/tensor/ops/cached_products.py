"""The fast path for a product that is called again and again without gradients, as in generation.

A token's product with a small weight takes less time than the checks and choices of `weight_product`. So
those are made once for each view of a weight and shape of input, and the pattern caches the outcome.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ...backends import Matrix
from ...backends.interface import PreparedProduct, ProductKind
from ...backends.routes import is_forced, product_kernels
from ...compat.torch_private import has_deferred_op, ops_are_intercepted
from ..subclass import SparseTensor
from .products import output_shape, product_spec

# Inputs of more tokens come in ever new shapes, and their products take long enough.
_MOST_TOKENS = 16


class _CachedProduct(NamedTuple):
    """The kernel that was chosen for one view of a weight and shape of input, and its output's shape."""

    run: PreparedProduct
    out_shape: tuple[int, ...]


def _is_plain(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Return whether a CPU kernel may read the tensor's memory as it is."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not has_deferred_op(tensor)
    )


def cached_product(
    x: torch.Tensor, weight: SparseTensor, bias: torch.Tensor | None, *, transposed: bool
) -> torch.Tensor | None:
    """Compute `x @ weight.T + bias` or, if `transposed`, `x @ weight + bias`.

    It returns None if this path cannot serve the call. The values, the modes and the input's layout can
    change between calls, so they are checked on each.
    """
    storage = weight._packed
    values, pattern = storage.values, storage.pattern
    if torch.is_grad_enabled() or not storage.mask_locked or type(values) is not torch.Tensor:
        return None
    if (
        is_forced()
        or ops_are_intercepted()
        or torch.is_autocast_enabled("cpu")
        or not _is_plain(x, values.dtype)
    ):
        return None
    view = weight._order or (weight.shape, weight.stride(), weight.storage_offset(), weight.dtype)
    key = view, transposed, x.shape, x.dtype
    cached = pattern.tables.get(key) or _prepare(key, x, weight, transposed=transposed)
    if cached is None or not (
        bias is None or (_is_plain(bias, x.dtype) and bias.shape == cached.out_shape[-1:])
    ):
        return None
    if values.shape[0] != pattern.slots or not values.is_contiguous():
        return None
    out = x.new_empty(cached.out_shape)
    cached.run(values, x, bias, out)
    return out


def _prepare(
    key: Hashable, x: torch.Tensor, weight: SparseTensor, *, transposed: bool
) -> _CachedProduct | None:
    """Choose the kernel and cache it under `key`. Return None unless one for a few tokens is the fastest."""
    if x.dim() == 0 or not 0 < x.numel() <= _MOST_TOKENS * x.shape[-1] or weight.dim() != 2:
        return None
    spec = product_spec(weight, x, None, transposed=transposed, features_last=True)
    pattern = weight._packed.pattern
    kernels = product_kernels(pattern.device)
    if spec is None or kernels is None:
        return None
    matrix = Matrix(pattern, weight._packed.values, spec.start, spec.rows, spec.columns)
    tokens = x.numel() // x.shape[-1]
    run = kernels.prepare_product(matrix, x.dtype, tokens, transposed=spec.transposed)
    if run is None or not kernels.sparse_pays(
        matrix, x.dtype, tokens, ProductKind.PLAIN, transposed=spec.transposed
    ):
        return None
    return pattern.table(key, lambda: _CachedProduct(run, output_shape(x, spec)))
