"""A packed matrix times a dense tensor, and its backward, on plain tensors and by either route."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F

from ...backends import Matrix
from ...backends.interface import ProductKind, SparseProducts
from ...backends.routes import product_kernels, takes_sparse_route
from ...compat.torch_private import is_fake, materialized
from ..pattern import Pattern, custom_op
from ..subclass import SparseTensor

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# `F.linear`, or a backend's faster form of it.
Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class MatrixView(NamedTuple):
    """How a weight shows a row-major matrix that lies in its packed buffer from entry `start` on."""

    start: int
    rows: int
    columns: int
    # Whether the weight shows the matrix's transpose.
    transposed: bool


class ProductSpec(NamedTuple):
    """A product with the row-major matrix W that lies in a packed buffer from entry `start` on.

    With M = W.T if `transposed` and W if not, it is `x @ M.T` if `features_last`, and `M @ x` if not.
    """

    start: int
    rows: int
    columns: int
    transposed: bool
    features_last: bool


# An op's schema has no named tuples, so a `ProductSpec` enters a custom op as its fields.
_SPEC_SCHEMA = "SymInt start, SymInt rows, SymInt columns, bool transposed, bool features_last"


def matrix_view(weight: SparseTensor) -> MatrixView | None:
    """Return the matrix that the weight's first two dimensions show.

    It is None unless the weight is a row-major matrix or its transpose, with zeros where pruned.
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
    rows, columns, down, across = size[0], size[1], stride[0], stride[1]
    if (across == 1 or columns == 1) and (down == columns or rows == 1):
        return MatrixView(start, rows, columns, transposed=False)
    if (down == 1 or rows == 1) and (across == rows or columns == 1):
        return MatrixView(start, columns, rows, transposed=True)
    return None


def is_plain(tensor: torch.Tensor, device: torch.device) -> bool:
    """Return whether this is a strided tensor on the device, and no subclass."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.device == device
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def is_ordinary(tensor: object, device: torch.device) -> TypeGuard[torch.Tensor]:
    """Return whether a kernel can take this tensor: a plain one on the device, or a tracer's fake of one."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if type(tensor) not in PLAIN_TYPES and (isinstance(tensor, SparseTensor) or not is_fake(tensor)):
        return False
    return tensor.device == device and tensor.layout == torch.strided and not tensor.is_nested


def product_spec(
    weight: SparseTensor, x: torch.Tensor, bias: torch.Tensor | None, *, transposed: bool, features_last: bool
) -> ProductSpec | None:
    """Describe the product whose M is `weight` or, if `transposed`, `weight.T`. The caller checks dtypes.

    It is None if no kernel can run the product, and if it is wrong: PyTorch's own op then says what is wrong.
    """
    view, device = matrix_view(weight), weight._packed.pattern.device
    if view is None or not is_ordinary(x, device) or x.dim() < 2 - features_last:
        return None
    start, rows, columns, shows_transpose = view
    transposed = transposed != shows_transpose
    outputs, inputs = (columns, rows) if transposed else (rows, columns)
    if x.shape[-1 if features_last else -2] != inputs:
        return None
    if bias is not None and not (is_ordinary(bias, device) and bias.shape == (outputs,)):
        return None
    return ProductSpec(start, rows, columns, transposed, features_last)


def output_shape(x: torch.Tensor, spec: ProductSpec) -> tuple[int, ...]:
    outputs = spec.columns if spec.transposed else spec.rows
    return (*x.shape[:-1], outputs) if spec.features_last else (*x.shape[:-2], outputs, x.shape[-1])


@custom_op(
    f"(Tensor values, Tensor x, Tensor? bias, {_SPEC_SCHEMA}) -> Tensor",
    lambda nnz, values, x, bias, *spec: x.new_empty(output_shape(x, ProductSpec(*spec))),
)
def product(
    pattern: Pattern,
    values: torch.Tensor,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    start: int,
    rows: int,
    columns: int,
    transposed: bool,
    features_last: bool,
) -> torch.Tensor:
    """Compute the product that a `ProductSpec` of the last five arguments describes, plus the bias.

    The result is contiguous, and has x's dtype, which under autocast is not that of the values.
    """
    spec, kernels = (
        ProductSpec(start, rows, columns, transposed, features_last),
        product_kernels(pattern.device),
    )
    out, _ = _by_sparse_kernels(kernels, _matrix(pattern, values, spec), x, bias, spec)
    return _by_dense_copy(kernels, pattern, values, x, bias, spec) if out is None else out


def _fake_backward(
    nnz: int,
    values: torch.Tensor,
    grad: torch.Tensor,
    x: torch.Tensor | None,
    needs_x_grad: bool,
    start: int,
    rows: int,
    columns: int,
    transposed: bool,
    features_last: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return empty tensors like the results of `product_backward`, for a tracer."""
    shape = output_shape(grad, ProductSpec(start, rows, columns, not transposed, features_last))
    return grad.new_empty(shape if needs_x_grad else 0), values.new_empty(0 if x is None else nnz + 1)


@custom_op(
    f"(Tensor values, Tensor grad, Tensor? x, bool needs_x_grad, {_SPEC_SCHEMA}) -> (Tensor, Tensor)",
    _fake_backward,
)
def product_backward(
    pattern: Pattern,
    values: torch.Tensor,
    grad: torch.Tensor,
    x: torch.Tensor | None,
    needs_x_grad: bool,
    start: int,
    rows: int,
    columns: int,
    transposed: bool,
    features_last: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of `product`: for x if `needs_x_grad`, and for the values if x is given.

    A gradient that is not wanted is an empty tensor.
    """
    # The gradient for x is the product of `grad` with the other orientation of the matrix.
    spec = ProductSpec(start, rows, columns, not transposed, features_last)
    kernels, matrix = product_kernels(pattern.device), _matrix(pattern, values, spec)
    x_grad, values_grad = _by_sparse_kernels(
        kernels, matrix, grad, None, spec, other_operand=x, needs_product=needs_x_grad
    )
    if x_grad is None and values_grad is None:
        dtype, linear = _vendor_linear(kernels, grad.dtype, short_lived=True)
        wide_grad = in_dtype(grad, dtype)
        if needs_x_grad:
            x_grad = in_dtype(_by_dense_copy(kernels, pattern, values, wide_grad, None, spec), grad.dtype)
        if x is not None:
            wide_x = in_dtype(x, dtype)
            left, right = (wide_x, wide_grad) if transposed else (wide_grad, wide_x)
            with _without_autocast(pattern.device_type):
                dense = outer_sum(left, right, features_last=features_last, linear=linear)
            values_grad = gather_part(pattern, dense, start, values.dtype)
    if x_grad is None:
        x_grad = grad.new_empty(0)
    return x_grad, grad.new_empty(0) if values_grad is None else values_grad


def _matrix(pattern: Pattern, values: torch.Tensor, spec: ProductSpec) -> Matrix:
    """Return the product's W as a backend takes it. Kernels trust the values, so they are checked here."""
    pattern.check(values, pattern.slots)
    return Matrix(pattern, values.contiguous(), spec.start, spec.rows, spec.columns)


def _by_sparse_kernels(
    kernels: SparseProducts | None,
    matrix: Matrix,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    spec: ProductSpec,
    *,
    other_operand: torch.Tensor | None = None,
    needs_product: bool = True,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Take the sparse route. Return the product if it is needed, and `values_grad` if there is an operand.

    `values_grad` is the SDDMM of `other_operand`, which is shaped like the product, with x. Both results are
    None if the dense route has to do the work.
    """
    tokens = x.numel() // (spec.rows if spec.transposed else spec.columns)
    length = 1 if spec.features_last else x.shape[-1]
    kind = ProductKind.PLAIN if other_operand is None and length == 1 else ProductKind.GENERAL
    if kernels is None or not takes_sparse_route(
        kernels, matrix, x.dtype, tokens, kind, transposed=spec.transposed
    ):
        return None, None
    shape, values = output_shape(x, spec), matrix.values
    if other_operand is not None and (
        other_operand.shape != shape or other_operand.dtype is not x.dtype or other_operand.device != x.device
    ):
        return None, None  # The saved input has been replaced since forward. PyTorch's op will say so.
    if tokens == 0:  # An expert that got no token. Asked here, since a tracer may not know the count.
        return x.new_empty(shape), None if other_operand is None else torch.zeros_like(values)
    out = x.new_empty(shape) if needs_product else None
    values_grad = None
    if other_operand is not None:
        other_operand, values_grad = materialized(other_operand), torch.empty_like(values)
    done = kernels.multiply(
        matrix,
        materialized(x),
        transposed=spec.transposed,
        length=length,
        bias=None if bias is None else materialized(bias),
        out=out,
        other_operand=other_operand,
        values_grad=values_grad,
    )
    return (out, values_grad) if done else (None, None)


def _by_dense_copy(
    kernels: SparseProducts | None,
    pattern: Pattern,
    values: torch.Tensor,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    spec: ProductSpec,
) -> torch.Tensor:
    """Take the dense route: scatter the matrix into a short-lived copy, and run the vendor's kernel on it."""
    start, rows, columns, transposed, features_last = spec
    dtype, linear = _vendor_linear(kernels, x.dtype)
    matrix = pattern.temporary_copy(values, start, start + rows * columns, dtype).view(rows, columns)
    if transposed:
        matrix = matrix.t()
    with _without_autocast(pattern.device_type):
        bias = None if bias is None else in_dtype(bias, dtype)
        out = dense_product(matrix, in_dtype(x, dtype), bias, features_last=features_last, linear=linear)
    return in_dtype(out, x.dtype)


def _vendor_linear(
    kernels: SparseProducts | None, dtype: torch.dtype, *, short_lived: bool = False
) -> tuple[torch.dtype, Linear]:
    """Return the dtype in which the dense route multiplies operands of this one, and its `F.linear`."""
    if kernels is None:
        return dtype, F.linear
    return kernels.dense_dtype(dtype), partial(kernels.dense_linear, short_lived=short_lived)


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    """Switch autocast off for a block, since the dtypes are settled. Where it is off, that costs nothing."""
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def in_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `tensor.to(dtype)`, at a tenth of its cost when there is nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def dense_product(
    matrix: torch.Tensor,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    features_last: bool,
    linear: Linear = F.linear,
) -> torch.Tensor:
    """Compute `x @ matrix.T + bias` if `features_last`, and otherwise `matrix @ x + bias`, by torch's ops."""
    if features_last:  # Unless it is contiguous, a batch would be multiplied an item at a time.
        return linear(x.contiguous() if x.dim() > 2 else x, matrix, bias)
    if bias is None:
        return (matrix @ x).contiguous()
    # A convolution, which adds its bias before it rounds.
    out = F.conv1d(x.reshape(-1, *x.shape[-2:]), matrix.contiguous().unsqueeze(-1), bias)
    return out.reshape(*x.shape[:-2], *out.shape[-2:]).contiguous()


def outer_sum(
    left: torch.Tensor, right: torch.Tensor, *, features_last: bool, linear: Linear = F.linear
) -> torch.Tensor:
    """Sum the outer product of two tensors' features over all tokens, which gives a matrix's gradient."""
    if not features_last:
        left, right = left.mT, right.mT
    if left.dim() != 2:
        left, right = left.reshape(-1, left.shape[-1]), right.reshape(-1, right.shape[-1])
    return linear(left.t(), right.t(), None)


def gather_part(
    pattern: Pattern, dense: torch.Tensor, start: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Pack `dense`, which is the buffer's part from entry `start` on. The other slots hold zeros."""
    dense = dense.view(-1)
    if dense.numel() != pattern.numel:
        dense = F.pad(dense, (start, pattern.numel - start - dense.numel()))
    return pattern.gather(dense, dtype)
