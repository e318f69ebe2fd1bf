"""Checks of whether a kernel supports the operands of a matrix product, and descriptions of the product."""

import math
from typing import Any, NamedTuple

import torch

from ...compat.torch_private import is_fake
from ..subclass import SparseTensor

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class ProductSpec(NamedTuple):
    """A product with the row-major matrix W that begins at entry `start` of a packed buffer.

    Let M be `W.T` if `transposed`, and otherwise W. The product is `x @ M.T` if `features_last`, and
    otherwise `M @ x`.
    """

    start: int
    rows: int
    columns: int
    transposed: bool
    features_last: bool


def product_spec(weight: SparseTensor, *, transposed: bool, features_last: bool = True) -> ProductSpec | None:
    """Describe the product with the weight's first two dimensions, or with their transpose if `transposed`.

    Return None unless the weight is a row-major matrix or its transpose, has pruned entries, and is known to
    be zero at them.
    """
    storage = weight._packed
    if storage.pattern.full:
        return None
    if not storage.mask_locked and not (
        weight.is_cpu and not is_fake(storage.values) and storage.has_zero_background()
    ):
        return None
    start: Any  # An int, or a tracer's symbol for one.
    if weight._order is not None:
        (size, stride), start = weight._order, 0
    elif weight.dtype == storage.values.dtype:
        size, stride, start = weight.shape, weight.stride(), weight.storage_offset()
    else:
        return None
    if len(size) < 2 or 0 in size or (len(size) > 2 and math.prod(size[2:]) != 1):
        return None
    rows, columns = size[0], size[1]
    down, across = stride[0], stride[1]
    if (across == 1 or columns == 1) and (down == columns or rows == 1):
        return ProductSpec(start, rows, columns, transposed, features_last)
    if (down == 1 or rows == 1) and (across == rows or columns == 1):
        return ProductSpec(start, columns, rows, not transposed, features_last)
    return None


def is_ordinary(tensor: Any, device: torch.device) -> bool:
    """Return whether a kernel can read this tensor: a plain or fake strided tensor on the device."""
    if type(tensor) not in _PLAIN_TYPES and (isinstance(tensor, SparseTensor) or not is_fake(tensor)):
        return False
    return tensor.device == device and tensor.layout is torch.strided and not tensor.is_nested


def operands_fit(spec: ProductSpec, x: torch.Tensor, bias: torch.Tensor | None, device: torch.device) -> bool:
    """Return whether a kernel supports these operands. Their dtypes are not checked here.

    For mismatched shapes this returns False, so that the caller runs PyTorch's own op, which raises the
    error.
    """
    _, rows, columns, transposed, features_last = spec
    outputs, inputs = (columns, rows) if transposed else (rows, columns)
    dim = -1 if features_last else -2
    if not is_ordinary(x, device) or x.ndim < -dim or x.shape[dim] != inputs:
        return False
    return bias is None or (is_ordinary(bias, device) and bias.shape == (outputs,))


def output_shape(x: torch.Tensor, spec: ProductSpec) -> tuple[int, ...]:
    """Return the shape of the product's result for this input."""
    outputs = spec.columns if spec.transposed else spec.rows
    return (*x.shape[:-1], outputs) if spec.features_last else (*x.shape[:-2], outputs, x.shape[-1])


def in_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `tensor.to(dtype)`. This is ten times faster if the tensor already has that dtype."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
