"""Overrides of `F.linear`, the matrix products and `F.embedding` that return packed weight gradients.

A shortcut applies only if the weight needs no gradient, or if its gradient would be masked anyway. The
gradient is masked if the weight is a parameter, or if PyTorch's own ops made it as a view of a parameter.
Shortcuts are not used under `torch.func`, forward-mode AD, `torch.jit.trace` or a dispatch mode other than
the compiler's. Whenever no shortcut applies, the override calls PyTorch's own function, and the op rules in
`rules/` compute the same result.

The arguments have PyTorch's names, so that keyword calls work.
"""

from typing import Any, TypeGuard

import torch
import torch.nn.functional as F

from ...backends.overrides import forced_choices
from ...compat import torch_private
from ..subclass import SparseTensor
from ..tables import override, shortcut
from ..tracing import refuse_onnx_export
from . import repeats
from .autograd_nodes import Lookup, Product
from .lookups import lookup
from .operands import in_dtype, is_ordinary, operands_fit, product_spec
from .products import ProductPlan, plan_for

# Autocast converts only tensors of these dtypes.
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ID_DTYPES = (torch.int64, torch.int32)
# `Product.apply` with less overhead.
_apply_product = torch_private.direct_apply(Product)


def shortcut_applies(weight: torch.Tensor) -> bool:
    """Return whether the weight's gradient may be computed packed, and no mode needs PyTorch's own ops."""
    if not isinstance(weight, SparseTensor):
        return False
    if torch_private.ops_are_intercepted():
        if torch.jit.is_tracing():
            refuse_onnx_export(weight)
            return False
        # The compiler knows our custom ops. Any other mode, such as a FLOP counter, knows only PyTorch's.
        if torch_private.transforms_active() or not torch_private.is_fake(weight._packed.values):
            return False
    return not torch.is_grad_enabled() or _gradient_is_masked(weight)


def _gradient_is_masked(weight: SparseTensor) -> bool:
    if weight._is_param or not weight.requires_grad:
        return True
    base = torch_private.viewed_tensor(weight)
    return isinstance(base, SparseTensor) and base._is_param


def product_dtype(weight: SparseTensor, x: torch.Tensor, bias: torch.Tensor | None) -> torch.dtype | None:
    """Return the dtype in which PyTorch would multiply these tensors, or None if it would raise an error."""
    storage = weight._packed
    dtype, device = storage.values.dtype, storage.pattern.device_type
    if device != "meta" and torch.is_autocast_enabled(device) and dtype is not torch.float64:
        castable = x.dtype in _AUTOCAST_DTYPES and (bias is None or bias.dtype in _AUTOCAST_DTYPES)
        return torch.get_autocast_dtype(device) if castable else None
    return dtype if x.dtype is dtype and (bias is None or bias.dtype is dtype) else None


def weight_product(
    x: torch.Tensor,
    weight: SparseTensor,
    bias: torch.Tensor | None,
    *,
    transposed: bool,
    features_last: bool = True,
) -> torch.Tensor | None:
    """Compute `x @ M.T + bias` if `features_last`, and otherwise `M @ x + bias`, following autocast.

    M is `weight.T` if `transposed`, and otherwise `weight`. Return None if no shortcut applies.
    """
    if not (isinstance(x, torch.Tensor) and shortcut_applies(weight)):
        return None
    storage = weight._packed
    pattern, values, key = storage.pattern, storage.values, None
    # The values of a weight that is being traced are not a plain tensor, and its sizes may be symbols.
    if storage.mask_locked and weight._order and type(values) is torch.Tensor and not torch.is_grad_enabled():
        key = weight._order, transposed, features_last, forced_choices()
        if (out := repeats.repeat(pattern, key, values, x, bias)) is not None:
            return out
    if (dtype := product_dtype(weight, x, bias)) is None:
        return None
    plan = plan_for(weight, dtype, transposed=transposed, features_last=features_last)
    if plan is None or not operands_fit(plan.spec, x, bias, pattern.device):
        return None
    x = in_dtype(x, dtype)
    bias = None if bias is None else in_dtype(bias, dtype)
    if torch.is_grad_enabled():
        return _apply_product(x, weight, bias, plan, transposed)
    out = plan.forward(pattern, values, x, bias)
    # A repeat would not notice a change of autocast's dtype.
    if key and isinstance(plan, ProductPlan) and not torch.is_autocast_enabled(pattern.device_type):
        plan.remember(pattern, key, values, x, bias)
    return out


def _is_packed_matrix(tensor: object) -> TypeGuard[SparseTensor]:
    return isinstance(tensor, SparseTensor) and tensor.dim() == 2


@shortcut(F.linear)
def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, **options: Any
) -> torch.Tensor:
    out = None
    if type(weight) is SparseTensor and weight.ndim == 2 and not options:
        out = weight_product(input, weight, bias, transposed=False)
    return F.linear(input, weight, bias, **options) if out is None else out


@shortcut(torch.addmm, torch.Tensor.addmm)
def addmm(
    input: torch.Tensor, mat1: torch.Tensor, mat2: torch.Tensor, *rest: Any, **options: Any
) -> torch.Tensor:
    out = None
    if (
        _is_packed_matrix(mat2)
        and isinstance(mat1, torch.Tensor)
        and mat1.dim() == 2
        and not (rest or options)
    ):
        out = weight_product(mat1, mat2, input, transposed=True)
    return torch.addmm(input, mat1, mat2, *rest, **options) if out is None else out


def _packed_matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    """Return `left @ right` if one of them is a packed matrix and a shortcut applies, and otherwise None."""
    if _is_packed_matrix(right):
        return weight_product(left, right, None, transposed=True)
    if _is_packed_matrix(left) and isinstance(right, torch.Tensor):
        return weight_product(right, left, None, transposed=False, features_last=right.dim() == 1)
    return None


@shortcut(torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
def matmul(input: torch.Tensor, other: torch.Tensor, **options: Any) -> torch.Tensor:
    out = None if options else _packed_matmul(input, other)
    return torch.matmul(input, other, **options) if out is None else out


@shortcut(torch.mm, torch.Tensor.mm)
def mm(input: torch.Tensor, mat2: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
    out = _packed_matmul(input, mat2) if input.dim() == mat2.dim() == 2 and not (rest or options) else None
    return torch.mm(input, mat2, *rest, **options) if out is None else out


@shortcut(F.embedding)
def embedding(
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    out = None
    if _is_packed_matrix(weight) and max_norm is None and not scale_grad_by_freq:
        out = _weight_lookup(input, weight, padding_idx)
    if out is None:
        return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return out


def _weight_lookup(ids: torch.Tensor, weight: SparseTensor, padding_idx: int | None) -> torch.Tensor | None:
    """Return `weight[ids]`, or None where no shortcut applies."""
    if not (shortcut_applies(weight) and is_ordinary(ids, weight.device) and ids.dtype in _ID_DTYPES):
        return None
    spec = product_spec(weight, transposed=False)
    if spec is None or spec.transposed or not (padding_idx is None or -spec.rows <= padding_idx < spec.rows):
        return None
    if not torch.is_grad_enabled():
        return lookup(weight._packed.pattern, weight._packed.values, ids, spec.start, spec.rows, spec.columns)
    padding_id = -1 if padding_idx is None else padding_idx % spec.rows
    return Lookup.apply(ids, weight, padding_id, spec)


if hasattr(torch.overrides, "redispatch_function"):

    @override(F.multi_head_attention_forward)
    def _attention(*args: Any, **kwargs: Any) -> Any:
        """Run attention with `__torch_function__` enabled, so that its `linear` calls use the shortcut.

        PyTorch passes the whole attention function to `__torch_function__`, which would run it with all
        overrides disabled.
        """
        with torch_private.with_torch_function():
            return torch.overrides.redispatch_function(F.multi_head_attention_forward, (), args, kwargs)
