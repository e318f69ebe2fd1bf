"""Shortcuts for the convolutions that are worth doing as a sparse product, on the CPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ...backends import Matrix
from ...backends.interface import ProductKind
from ...backends.routes import sparse_kernels, takes_sparse_route
from ...compat import torch_private
from ..subclass import SparseTensor
from ..tables import shortcut
from .products import is_ordinary
from .shortcuts import weight_product


def _each(value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * count if len(values) == 1 else values


def _pointwise(x: torch.Tensor, weight: SparseTensor, bias: Any, stride: list[int]) -> torch.Tensor | None:
    """A 1x1 convolution is a product over channels."""
    channels_last = any(torch_private.is_channels_last(tensor) for tensor in (x, weight))
    if max(stride) > 1:
        every: Any = (..., *(slice(None, None, step) for step in stride))
        x = x[every]
    if channels_last:
        out = weight_product(x.movedim(1, -1), weight, bias, True, True)
        return None if out is None else out.movedim(-1, 1)
    out = weight_product(x.flatten(2), weight, bias, True, False)
    return None if out is None else out.unflatten(2, x.shape[2:])


def _unfolded(x: torch.Tensor, weight: SparseTensor, bias: Any, *window: Any) -> torch.Tensor | None:
    """Deep in a network a weight outgrows its input's patches, which are then the cheaper thing to copy."""
    stride, padding, dilation = window
    if not weight.is_contiguous() or any(map(torch_private.is_channels_last, (x, weight))):
        return None
    sides = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    size = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, step, pad, gap in sides]
    if min(size) < 1 or not 0 < len(x) * math.prod(size) <= len(weight) or x.shape[1] != weight.shape[1]:
        return None
    patches = F.unfold(x, weight.shape[2:], dilation, padding, stride)
    out = weight_product(patches, weight.flatten(1), bias, True, False)
    return None if out is None else out.unflatten(2, size)


def _as_product(x: Any, weight: SparseTensor, bias: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """None where the vendor's convolution should run, or should say what is wrong with the arguments."""
    sides, pointwise = weight.dim() - 2, math.prod(weight.shape[2:]) == 1
    stride, dilation = _each(stride, sides), _each(dilation, sides)
    if padding == "valid" or (padding == "same" and pointwise and set(stride) == {1}):
        padding = 0
    if isinstance(padding, str):
        return None
    padding = _each(padding, sides)
    if (
        {len(stride), len(padding), len(dilation)} != {sides}
        or min(*stride, *dilation) < 1
        or min(padding) < 0
    ):
        return None
    # A tracer must not look at the density. It gets the 1x1 product, which chooses its route when it runs.
    traced = torch_private.is_fake(weight._packed.values)
    if not (traced or _pays(weight)):
        return None
    if pointwise and not any(padding):
        return _pointwise(x, weight, bias, stride)
    return _unfolded(x, weight, bias, stride, padding, dilation) if sides == 2 and not traced else None


def _pays(weight: SparseTensor) -> bool:
    dtype = weight._packed.values.dtype
    if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    kernels, storage = sparse_kernels(weight.device), weight._packed
    if weight.numel() == 0 or kernels is None:
        return False
    matrix = Matrix(storage.pattern, storage.values, 0, len(weight), weight.numel() // len(weight))
    return takes_sparse_route(kernels, matrix, dtype, tokens=1, kind=ProductKind.CONVOLUTION)


def _register(function: Any, dimensions: int) -> None:
    @shortcut(function)
    def convolution(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> torch.Tensor:
        usable = isinstance(weight, SparseTensor) and weight.is_cpu and is_ordinary(input, weight.device)
        usable = usable and groups == 1 and input.dim() == weight.dim() == dimensions
        out = _as_product(input, weight, bias, stride, padding, dilation) if usable else None
        return function(input, weight, bias, stride, padding, dilation, groups) if out is None else out


_register(F.conv1d, 3)
_register(F.conv2d, 4)
_register(F.conv3d, 5)
