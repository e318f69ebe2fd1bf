"""Shortcuts for the CPU convolutions that are faster as a sparse matrix product.

These are 1x1 convolutions, and 2-D convolutions whose unfolded input is smaller than the weight. Any other
convolution runs PyTorch's kernel on a temporary dense copy of the weight (`rules/matmul.py`).
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...backends import Matrix
from ...backends.interface import ProductKind
from ...backends.routes import product_kernels_unless_dense, takes_sparse_route
from ...compat import torch_private
from ..subclass import SparseTensor
from ..tables import override, shortcut
from ..tracing import refuse_onnx_export
from .operands import is_ordinary
from .shortcuts import product_dtype, weight_product

# A stride, padding or dilation as the user passes it: one number, or one for each spatial dimension.
_Sizes = int | tuple[int, ...] | list[int]


def _for_each_side(value: _Sizes, count: int) -> tuple[int, ...]:
    """Return a stride, padding or dilation as a tuple. A single number is repeated `count` times."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * count if len(values) == 1 else values


def _pointwise(
    x: torch.Tensor, weight: SparseTensor, bias: torch.Tensor | None, stride: tuple[int, ...]
) -> torch.Tensor | None:
    """Compute a 1x1 convolution as a product over its channels. Return None if no shortcut applies."""
    channels_last = any(torch_private.is_channels_last(tensor) for tensor in (x, weight))
    if max(stride) > 1:
        x = x[:, :, *(slice(None, None, step) for step in stride)]
    if channels_last:
        out = weight_product(x.movedim(1, -1), weight, bias, transposed=False, features_last=True)
        return None if out is None else out.movedim(-1, 1)
    out = weight_product(x.flatten(2), weight, bias, transposed=False, features_last=False)
    return None if out is None else out.unflatten(2, x.shape[2:])


def _unfolded(
    x: torch.Tensor,
    weight: SparseTensor,
    bias: torch.Tensor | None,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> torch.Tensor | None:
    """Compute a 2-D convolution as a product with the input's unfolded patches, or return None.

    This is done only if the patches are no larger than the weight, as in the late layers of a network.
    Copying the patches is then cheaper than making a dense copy of the weight.
    """
    if not weight.is_contiguous() or any(map(torch_private.is_channels_last, (x, weight))):
        return None
    sides = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    size = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in sides]
    if min(size) < 1 or not 0 < len(x) * math.prod(size) <= len(weight) or x.shape[1] != weight.shape[1]:
        return None
    patches = F.unfold(x, weight.shape[2:], dilation, padding, stride)
    matrix = weight.flatten(1)
    if not isinstance(matrix, SparseTensor):
        return None
    out = weight_product(patches, matrix, bias, transposed=False, features_last=False)
    return None if out is None else out.unflatten(2, size)


def _as_product(
    x: torch.Tensor,
    weight: SparseTensor,
    bias: torch.Tensor | None,
    stride: _Sizes,
    padding: _Sizes | str,
    dilation: _Sizes,
) -> torch.Tensor | None:
    """Compute a convolution as a matrix product.

    Return None if PyTorch's convolution should run instead, either because it suits the case better or so
    that it reports invalid arguments.
    """
    sides = weight.dim() - 2
    pointwise = math.prod(weight.shape[2:]) == 1
    stride, dilation = _for_each_side(stride, sides), _for_each_side(dilation, sides)
    if padding == "valid" or (padding == "same" and pointwise and set(stride) == {1}):
        padding = 0
    if isinstance(padding, str):
        return None
    padding = _for_each_side(padding, sides)
    if (
        {len(stride), len(padding), len(dilation)} != {sides}
        or min(*stride, *dilation) < 1
        or min(padding) < 0
    ):
        return None
    # A trace must not depend on the density. So a traced 1x1 convolution always becomes a product, which
    # chooses its route at run time.
    traced = torch_private.is_fake(weight._packed.values)
    if not (traced or _prefers_sparse_route(weight, product_dtype(weight, x, bias))):
        return None
    if pointwise and not any(padding):
        return _pointwise(x, weight, bias, stride)
    if sides == 2 and not traced:
        return _unfolded(x, weight, bias, stride=stride, padding=padding, dilation=dilation)
    return None


def _prefers_sparse_route(weight: SparseTensor, dtype: torch.dtype | None) -> bool:
    """Return whether the sparse route is forced, or is faster than the vendor's convolution."""
    kernels = product_kernels_unless_dense(weight.device)
    storage = weight._packed
    if weight.numel() == 0 or kernels is None or dtype is None:
        return False
    matrix = Matrix(
        storage.pattern, storage.values, start=0, rows=len(weight), columns=weight.numel() // len(weight)
    )
    return takes_sparse_route(
        kernels, matrix, dtype, tokens=1, kind=ProductKind.CONVOLUTION, transposed=False
    )


def _traced_copy(tensor: SparseTensor) -> torch.Tensor:
    """Return a dense copy, made by an op that `torch.jit.trace` records."""
    refuse_onnx_export(tensor)
    return torch.cat([tensor])


def _traced(function: Callable[..., torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
    """Call a convolution so that `torch.jit.trace` records it.

    The tracer records only an inner op that PyTorch's convolution calls, and a packed argument never reaches
    that op. The result would be traced as a constant. So each packed argument is first made dense, by an op
    that the tracer does record.
    """
    args, kwargs = torch_private.map_instances(SparseTensor, _traced_copy, (args, kwargs))
    return function(*args, **kwargs)


def _register_without_shortcut(function: Callable[..., torch.Tensor]) -> None:
    @override(function)
    def convolution(*args: object, **kwargs: object) -> torch.Tensor:
        return _traced(function, *args, **kwargs) if torch.jit.is_tracing() else function(*args, **kwargs)


def _register(function: Callable[..., torch.Tensor], *, dimensions: int) -> None:
    """Register the shortcut for a convolution whose input and weight have this many dimensions."""

    @shortcut(function)
    def convolution(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: _Sizes = 1,
        padding: _Sizes | str = 0,
        dilation: _Sizes = 1,
        groups: int = 1,
    ) -> torch.Tensor:
        if torch.jit.is_tracing():
            return _traced(function, input, weight, bias, stride, padding, dilation, groups)
        out = None
        if (
            isinstance(weight, SparseTensor)
            and weight.is_cpu
            and is_ordinary(input, weight.device)
            and groups == 1
            and input.dim() == weight.dim() == dimensions
        ):
            out = _as_product(input, weight, bias, stride, padding, dilation)
        return function(input, weight, bias, stride, padding, dilation, groups) if out is None else out


_register(F.conv1d, dimensions=3)
_register(F.conv2d, dimensions=4)
_register(F.conv3d, dimensions=5)
for _function in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d, torch.convolution):
    _register_without_shortcut(_function)
