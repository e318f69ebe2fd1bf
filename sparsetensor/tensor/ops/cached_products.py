"""The short way for a product that is called again and again without gradients, as in generation.

A token's product with a small weight takes less time than the checks and choices of the general way. So those
are made once for each shape of input, and the pattern remembers the outcome.
"""

from typing import Any, NamedTuple

import torch

from ...backends import Matrix
from ...backends.interface import ProductKind, ReadyProduct
from ...backends.routes import is_forced, product_kernels
from ...compat.torch_private import is_lazy, is_watched
from ..subclass import SparseTensor
from .products import form_of, output_shape

# Inputs of more tokens come in ever new shapes, and their products take long enough.
_MOST_TOKENS = 16


class _Repeat(NamedTuple):
    run: ReadyProduct
    out_shape: tuple[int, ...]


def _is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Whether a CPU kernel may read the tensor's memory as it is."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not is_lazy(tensor)
    )


def repeated_product(x: Any, weight: SparseTensor, bias: Any, *, transposed: bool) -> torch.Tensor | None:
    """`x @ weight.T + bias` or, if `transposed`, `x @ weight + bias`. None where the general way must go."""
    storage = weight._packed
    values, pattern = storage.values, storage.pattern
    if torch.is_grad_enabled() or not storage.mask_locked or type(values) is not torch.Tensor:
        return None
    if is_forced() or is_watched() or torch.is_autocast_enabled("cpu") or not _is_plain(x, values.dtype):
        return None
    view = weight._order or (weight.shape, weight.stride(), weight.storage_offset(), weight.dtype)
    key = view, transposed, x.shape, x.dtype
    repeat = pattern.tables.get(key) or _remember(key, x, weight, transposed)
    if repeat is None or not (
        bias is None or (_is_plain(bias, x.dtype) and bias.shape == repeat.out_shape[-1:])
    ):
        return None
    if values.shape[0] != pattern.slots or not values.is_contiguous():
        return None
    out = x.new_empty(repeat.out_shape)
    repeat.run(values, x, bias, out)
    return out


def _remember(key: Any, x: torch.Tensor, weight: SparseTensor, transposed: bool) -> _Repeat | None:
    if x.dim() == 0 or not 0 < x.numel() <= _MOST_TOKENS * x.shape[-1] or weight.dim() != 2:
        return None
    form, pattern = form_of(weight, x, None, transposed, features_last=True), weight._packed.pattern
    kernels = product_kernels(pattern.device)
    if form is None or kernels is None:
        return None
    matrix = Matrix(pattern, weight._packed.values, form.start, form.rows, form.columns)
    tokens = x.numel() // x.shape[-1]
    run = kernels.ready_product(matrix, form.transposed, x.dtype, tokens)
    if run is None or not kernels.sparse_pays(matrix, x.dtype, tokens, ProductKind.PLAIN):
        return None
    return pattern.table(key, lambda: _Repeat(run, output_shape(x, form)))
