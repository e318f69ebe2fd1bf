"""Torch functions that are taken above autograd, so that no dense weight or gradient need exist.

Each applies where the gradient would be masked anyway, and otherwise calls PyTorch's own function:
dispatch alone is complete and correct. Parameters are named as PyTorch names them, for keyword calls.
"""

from typing import Any

import torch
import torch.nn.functional as F

from ...compat import torch_private
from ..subclass import DTYPES, SparseTensor
from ..tables import override, shortcut
from .autograd_nodes import Lookup, Product
from .cached_products import repeated_product
from .lookups import lookup
from .products import form_of, is_ordinary, matrix_in, product

_apply_product = torch_private.direct_apply(Product)


def _applies(weight: Any) -> bool:
    if not isinstance(weight, SparseTensor) or torch_private.transforms_active() or torch.jit.is_tracing():
        return False
    values = weight._packed.values
    if torch_private.is_traced(values) and not torch_private.is_fake(values):
        return False  # A mode such as a FLOP counter is watching, and knows only PyTorch's ops.
    if weight._is_param or not (weight.requires_grad and torch.is_grad_enabled()):
        return True
    base = torch_private.viewed_tensor(weight)
    return isinstance(base, SparseTensor) and base._is_param


def weight_product(x: Any, weight: Any, bias: Any, as_is: bool, features_last: bool) -> torch.Tensor | None:
    """The product with the weight, or its transpose, as `Form`'s M. None where no shortcut applies."""
    form = form_of(weight, x, bias, not as_is, features_last) if _applies(weight) else None
    if form is None:
        return None
    dtype, device = weight._packed.values.dtype, weight._packed.pattern.device_type
    if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
        if any(t is not None and t.dtype not in DTYPES[1:] for t in (x, bias)):
            return None
        dtype = torch.get_autocast_dtype(device)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype != dtype or (bias is not None and bias.dtype != dtype):
        return None
    if torch.is_grad_enabled():
        return _apply_product(x, weight, bias, form, as_is)
    return product(weight._packed.pattern, weight._packed.values, x, bias, *form)


def _features_last(x: Any, weight: SparseTensor, bias: Any, *, as_is: bool) -> torch.Tensor | None:
    out = repeated_product(x, weight, bias, transposed=not as_is)
    return weight_product(x, weight, bias, as_is, True) if out is None else out


def _is_matrix(tensor: Any) -> bool:
    return isinstance(tensor, SparseTensor) and tensor.dim() == 2


@shortcut(F.linear)
def linear(input: Any, weight: Any, bias: Any = None, **options: Any) -> torch.Tensor:
    out = _features_last(input, weight, bias, as_is=True) if _is_matrix(weight) and not options else None
    return F.linear(input, weight, bias, **options) if out is None else out


@shortcut(torch.addmm, torch.Tensor.addmm)
def addmm(input: Any, mat1: Any, mat2: Any, *rest: Any, **options: Any) -> torch.Tensor:
    usable = _is_matrix(mat2) and isinstance(mat1, torch.Tensor) and mat1.dim() == 2 and not (rest or options)
    out = _features_last(mat1, mat2, input, as_is=False) if usable else None
    return torch.addmm(input, mat1, mat2, *rest, **options) if out is None else out


def _matmul(left: Any, right: Any) -> torch.Tensor | None:
    if _is_matrix(right):
        return _features_last(left, right, None, as_is=False)
    if _is_matrix(left) and isinstance(right, torch.Tensor):
        return weight_product(right, left, None, True, right.dim() == 1)
    return None


@shortcut(torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
def matmul(input: Any, other: Any, **options: Any) -> torch.Tensor:
    out = None if options else _matmul(input, other)
    return torch.matmul(input, other, **options) if out is None else out


@shortcut(torch.mm, torch.Tensor.mm)
def mm(input: Any, mat2: Any, *rest: Any, **options: Any) -> torch.Tensor:
    out = _matmul(input, mat2) if input.dim() == mat2.dim() == 2 and not (rest or options) else None
    return torch.mm(input, mat2, *rest, **options) if out is None else out


@shortcut(F.embedding)
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    usable = _is_matrix(weight) and max_norm is None and not scale_grad_by_freq and _applies(weight)
    usable = usable and is_ordinary(input, weight.device) and input.dtype in (torch.int64, torch.int32)
    matrix = matrix_in(weight) if usable else None
    if matrix is None or matrix[3] or not (padding_idx is None or -matrix[1] <= padding_idx < matrix[1]):
        return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if not torch.is_grad_enabled():
        return lookup(weight._packed.pattern, weight._packed.values, input, *matrix[:3])
    return Lookup.apply(input, weight, -1 if padding_idx is None else padding_idx % matrix[1], matrix[:3])


if hasattr(torch.overrides, "redispatch_function"):

    @override(F.multi_head_attention_forward)
    def _attention(*args: Any, **kwargs: Any) -> Any:
        """It hands itself over whole, which would hide the `linear` calls inside it."""
        with torch_private.with_torch_function():
            return torch.overrides.redispatch_function(F.multi_head_attention_forward, (), args, kwargs)
