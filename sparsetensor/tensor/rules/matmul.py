"""The rules for matrix products and convolutions that no shortcut in `ops/` has handled.

They use the sparse kernels, or the vendor's kernel on a temporary dense copy. Autograd saves the packed
tensor and not the copy, so backward unpacks it again.
"""

import math
from itertools import pairwise
from typing import Any

import torch

from ...compat.torch_private import OpOverload, needs_dispatcher
from ..ops.operands import operands_fit
from ..ops.products import plan_for
from ..pattern import Pattern, custom_op
from ..storage import PackedStorage
from ..subclass import SparseTensor, wrap
from ..tables import Args, Kwargs, rule
from ..view import plain, span

aten = torch.ops.aten


@rule(
    aten.bmm.default,
    aten.baddbmm.default,
    aten.mv.default,
    aten.addmv.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)
def on_dense_copies(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run the vendor's kernel on a short-lived dense copy of each packed argument."""
    return op(*map(plain, args), **kwargs)


@rule(aten.mm.default, aten.addmm.default)
def matrix_product(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Run `mm` or `addmm` by a `ProductPlan`, which chooses the route, if its operands allow that."""
    *added, left, right = args
    bias = added.pop() if added else None
    on_left = isinstance(left, SparseTensor)
    weight, x = (left, right) if on_left else (right, left)
    usable = not kwargs and x.dim() == 2 and x.dtype == weight.dtype and not (on_left and bias is not None)
    if usable and isinstance(weight, SparseTensor) and (bias is None or bias.dtype == x.dtype):
        storage = weight._packed
        plan = plan_for(weight, x.dtype, transposed=not on_left, features_last=not on_left)
        if plan and operands_fit(plan.spec, x, bias, storage.pattern.device):
            return plan.forward(storage.pattern, storage.values, x, bias)
    return on_dense_copies(op, args, kwargs)


@rule(aten._grouped_mm.default)
def product_by_experts(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Multiply tokens that are sorted by expert with a stack of experts, skipping experts without tokens.

    This needs each expert's range of tokens on the CPU. To avoid a synchronization, a GPU uses a dense copy
    of the stack instead.
    """
    ranges = None if kwargs else _token_ranges(*args)
    if ranges is None:
        return on_dense_copies(op, args, kwargs)
    x, experts, *_ = args
    out = x.new_zeros(len(x), experts.shape[2])
    for number, (first, end) in enumerate(ranges):
        if first < end:
            expert = aten.select.int(experts, 0, number)
            out[first:end] = matrix_product(aten.mm.default, (x[first:end], expert), {})
    return out


def _token_ranges(
    x: torch.Tensor, experts: torch.Tensor, ends: torch.Tensor | None = None, *others: object
) -> list[tuple[int, int]] | None:
    """Return the start and stop of each expert's tokens, from the arguments of `_grouped_mm`.

    Return None for the op's other forms, and for invalid arguments, which PyTorch's own kernel reports.
    """
    if (
        others
        or ends is None
        or not isinstance(experts, SparseTensor)
        or needs_dispatcher(experts._packed.values)
    ):
        return None
    if any(needs_dispatcher(one) or not one.is_cpu for one in (x, ends)) or not experts.is_cpu:
        return None
    if (x.dim(), experts.dim()) != (2, 3) or (*ends.shape, x.shape[1]) != experts.shape[:2]:
        return None
    # PyTorch pads a result's rows to 16 bytes, and its next grouped product relies on that.
    if x.dtype != experts.dtype or ends.dtype != torch.int32 or experts.shape[2] * x.itemsize % 16:
        return None
    ranges = list(pairwise([0, *ends.tolist()]))
    return ranges if all(first <= end <= len(x) for first, end in ranges) else None


@rule(aten.select_backward.default, aten.slice_backward.default)
def slice_gradient(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Keep a weight's gradient packed when a shortcut computed it for a slice, such as one expert.

    The shortcut's gradient is a slice of a packed tensor of the whole weight's shape. This rule returns that
    whole tensor, with zeros outside the slice.
    """
    grad, size, *where = args
    storage = grad._packed
    if not storage.mask_locked or storage.pattern.full or math.prod(size) != storage.pattern.numel:
        return on_dense_copies(op, args, kwargs)
    whole = torch.empty(size, device="meta")
    part = (aten.select.int if op is aten.select_backward.default else aten.slice.Tensor)(whole, *where)
    same_place = (part.shape, part.stride(), part.storage_offset()) == (
        grad.shape,
        grad.stride(),
        grad.storage_offset(),
    )
    if not (same_place and part.is_contiguous() and grad.dtype == storage.values.dtype):
        return on_dense_copies(op, args, kwargs)
    values = _only_between(storage.pattern, storage.values, *span(grad))
    return wrap(PackedStorage(storage.pattern, values), size, whole.stride())


@custom_op(
    "(Tensor values, SymInt start, SymInt stop) -> Tensor", lambda nnz, values, *_: torch.empty_like(values)
)
def _only_between(pattern: Pattern, values: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Return a copy of the values that is zero outside entries `start` to `stop` of the buffer."""
    out = torch.zeros_like(values)
    if not values.is_meta:
        slots = slice(pattern.slot_at(start), pattern.slot_at(stop))
        out[slots] = values[slots]
    return out
