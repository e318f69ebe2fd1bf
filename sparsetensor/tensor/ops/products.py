"""A packed matrix times a dense tensor, and its backward, on plain tensors and by either route."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ...backends import Matrix
from ...backends.interface import ProductKind, SparseProducts
from ...backends.routes import product_kernels, takes_sparse_route
from ...compat.torch_private import in_memory, is_fake, without_autocast
from ..pattern import Pattern, opaque
from ..subclass import SparseTensor


class Form(NamedTuple):
    """A product with the row-major matrix W that lies in a packed buffer from entry `start` on.

    With M = W.T if `transposed` and W if not, it is `x @ M.T` if `features_last`, and `M @ x` if not.
    """

    start: int
    rows: int
    columns: int
    transposed: bool
    features_last: bool


_FORM = "SymInt start, SymInt rows, SymInt columns, bool transposed, bool features_last"


def matrix_in(weight: SparseTensor) -> tuple[Any, int, int, bool] | None:
    """The start, rows and columns of the row-major matrix that the weight's first two dimensions show, and
    whether they show its transpose. None unless the weight is such a matrix, with zeros where pruned."""
    storage = weight._packed
    if storage.pattern.full:
        return None
    if not storage.mask_locked and not (
        weight.is_cpu and not is_fake(storage.values) and storage.has_zero_background()
    ):
        return None
    start: Any
    if weight._order is not None:
        (size, stride), start = weight._order, 0
    elif weight.dtype == storage.values.dtype:
        size, stride, start = weight.shape, weight.stride(), weight.storage_offset()
    else:
        return None
    if len(size) < 2 or 0 in size or math.prod(size[2:]) != 1:
        return None
    rows, columns, down, across = size[0], size[1], stride[0], stride[1]
    if (across == 1 or columns == 1) and (down == columns or rows == 1):
        return start, rows, columns, False
    if (down == 1 or rows == 1) and (across == rows or columns == 1):
        return start, columns, rows, True
    return None


def is_ordinary(tensor: Any, device: torch.device) -> bool:
    """Whether a kernel can take this tensor: a plain one on the device, or a tracer's stand-in for one."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and (
        isinstance(tensor, SparseTensor) or not isinstance(tensor, torch.Tensor) or not is_fake(tensor)
    ):
        return False
    return tensor.device == device and tensor.layout == torch.strided and not tensor.is_nested


def form_of(weight: SparseTensor, x: Any, bias: Any, transposed: bool, features_last: bool) -> Form | None:
    """The form of the product with `weight`, or its transpose, as M. None for a product that has no such
    form, and for a wrong one: PyTorch's own op then says what is wrong. Dtypes are the caller's to check."""
    matrix, device = matrix_in(weight), weight._packed.pattern.device
    if matrix is None or not is_ordinary(x, device) or x.dim() < 2 - features_last:
        return None
    start, rows, columns, flipped = matrix
    transposed = transposed != flipped
    outputs, inputs = (columns, rows) if transposed else (rows, columns)
    if x.shape[-1 if features_last else -2] != inputs:
        return None
    if bias is not None and not (is_ordinary(bias, device) and bias.shape == (outputs,)):
        return None
    return Form(start, rows, columns, transposed, features_last)


def output_shape(x: torch.Tensor, form: Form) -> tuple[int, ...]:
    outputs = form.columns if form.transposed else form.rows
    return (*x.shape[:-1], outputs) if form.features_last else (*x.shape[:-2], outputs, x.shape[-1])


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`to`, at a tenth of its cost when there is nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _by_sparse_kernels(
    kernels: SparseProducts | None,
    matrix: Matrix,
    x: torch.Tensor,
    bias: Any,
    form: Form,
    partner: Any,
    wanted: bool,
) -> tuple[Any, Any] | None:
    """The product if `wanted`, and the kept entries of its matrix's gradient if `partner` is that of the
    product. None if the dense route has to do it."""
    tokens = x.numel() // (form.rows if form.transposed else form.columns)
    length = 1 if form.features_last else x.shape[-1]
    kind = ProductKind.PLAIN if partner is None and length == 1 else ProductKind.GENERAL
    if kernels is None or not takes_sparse_route(kernels, matrix, x.dtype, tokens, kind):
        return None
    shape, values = output_shape(x, form), matrix.values
    if partner is not None and (partner.shape != shape or partner.dtype is not x.dtype or not partner.is_cpu):
        return None  # The saved input has been replaced since forward. PyTorch's op will say so.
    if tokens == 0:  # An expert that got no token. Asked here, since a tracer may not know the count.
        return x.new_empty(shape), None if partner is None else torch.zeros_like(values)
    out = x.new_empty(shape) if wanted else None
    sampled = None
    if partner is not None:
        partner, sampled = in_memory(partner), torch.empty_like(values)
    if bias is not None:
        bias = in_memory(bias)
    if not kernels.multiply(matrix, form.transposed, length, in_memory(x), bias, out, partner, sampled):
        return None
    return out, sampled


def _matrix(pattern: Pattern, values: torch.Tensor, form: Form) -> Matrix:
    pattern.check(values, pattern.slots)
    return Matrix(pattern, values.contiguous(), form.start, form.rows, form.columns)


def dense_product(
    matrix: torch.Tensor,
    x: torch.Tensor,
    bias: Any,
    features_last: bool,
    linear: Callable[..., torch.Tensor] = F.linear,
) -> torch.Tensor:
    if features_last:  # Unless it is contiguous, a batch would be multiplied an item at a time.
        return linear(x.contiguous() if x.dim() > 2 else x, matrix, bias)
    if bias is None:
        return (matrix @ x).contiguous()
    # A convolution, which adds its bias before it rounds.
    out = F.conv1d(x.reshape(-1, *x.shape[-2:]), matrix.contiguous().unsqueeze(-1), bias)
    return out.reshape(*x.shape[:-2], *out.shape[-2:]).contiguous()


def outer_sum(
    left: torch.Tensor,
    right: torch.Tensor,
    features_last: bool,
    linear: Callable[..., torch.Tensor] = F.linear,
) -> torch.Tensor:
    """The sum over all tokens of the outer product of their features: a matrix's gradient."""
    if not features_last:
        left, right = left.mT, right.mT
    if left.dim() != 2:
        left, right = left.reshape(-1, left.shape[-1]), right.reshape(-1, right.shape[-1])
    return linear(left.t(), right.t(), None)


def _vendor(
    kernels: SparseProducts | None, dtype: torch.dtype, *, short_lived: bool = False
) -> tuple[torch.dtype, Callable[..., torch.Tensor]]:
    """The dtype in which the dense route multiplies operands of this one, and its `F.linear`."""
    if kernels is None:
        return dtype, F.linear
    return kernels.dense_dtype(dtype), partial(kernels.dense_linear, short_lived=short_lived)


def _by_dense_copy(
    kernels: SparseProducts | None,
    pattern: Pattern,
    values: torch.Tensor,
    x: torch.Tensor,
    bias: Any,
    form: Form,
) -> torch.Tensor:
    start, rows, columns, transposed, features_last = form
    dtype, linear = _vendor(kernels, x.dtype)
    matrix = pattern.temporary_copy(values, start, start + rows * columns, dtype).view(rows, columns)
    with without_autocast():
        bias = None if bias is None else cast(bias, dtype)
        out = dense_product(matrix.t() if transposed else matrix, cast(x, dtype), bias, features_last, linear)
    return cast(out, x.dtype)


def gather_part(
    pattern: Pattern, dense: torch.Tensor, start: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Values that hold the kept entries of this part of the buffer, and zeros elsewhere."""
    dense = dense.view(-1)
    if dense.numel() != pattern.numel:
        dense = F.pad(dense, (start, pattern.numel - start - dense.numel()))
    return pattern.gather(dense, dtype)


@opaque(
    f"(Tensor values, Tensor x, Tensor? bias, {_FORM}) -> Tensor",
    lambda nnz, values, x, bias, *form: x.new_empty(output_shape(x, Form(*form))),
)
def product(pattern: Pattern, values: torch.Tensor, x: torch.Tensor, bias: Any, *fields: Any) -> torch.Tensor:
    """The product that `Form(*fields)` describes, plus a bias. Contiguous, and in x's dtype, which under
    autocast is not that of the values."""
    form, kernels = Form(*fields), product_kernels(pattern.device)
    results = _by_sparse_kernels(kernels, _matrix(pattern, values, form), x, bias, form, None, True)
    return _by_dense_copy(kernels, pattern, values, x, bias, form) if results is None else results[0]


def _fake_backward(
    nnz: int, values: torch.Tensor, grad: torch.Tensor, x: Any, for_x: bool, *fields: Any
) -> Any:
    form = Form(*fields)
    shape = output_shape(grad, form._replace(transposed=not form.transposed))
    return grad.new_empty(shape if for_x else 0), values.new_empty(0 if x is None else nnz + 1)


@opaque(f"(Tensor values, Tensor grad, Tensor? x, bool for_x, {_FORM}) -> (Tensor, Tensor)", _fake_backward)
def product_backward(
    pattern: Pattern, values: torch.Tensor, grad: torch.Tensor, x: Any, for_x: bool, *fields: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient for x if `for_x`, and for the values if x is given. An empty tensor for one not wanted."""
    start, rows, columns, transposed, features_last = fields
    back = Form(start, rows, columns, not transposed, features_last)
    kernels, matrix = product_kernels(pattern.device), _matrix(pattern, values, back)
    grad_x, grad_values = _by_sparse_kernels(kernels, matrix, grad, None, back, x, for_x) or (None, None)
    if grad_x is None and grad_values is None:
        dtype, linear = _vendor(kernels, grad.dtype, short_lived=True)
        wide_grad = cast(grad, dtype)
        if for_x:
            grad_x = cast(_by_dense_copy(kernels, pattern, values, wide_grad, None, back), grad.dtype)
        if x is not None:
            left, right = (cast(x, dtype), wide_grad) if transposed else (wide_grad, cast(x, dtype))
            with without_autocast():
                dense = outer_sum(left, right, features_last, linear)
            grad_values = gather_part(pattern, dense, start, values.dtype)
    if grad_x is None:
        grad_x = grad.new_empty(0)
    return grad_x, grad.new_empty(0) if grad_values is None else grad_values
