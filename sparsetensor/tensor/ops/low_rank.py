"""Products with `W + (BA) * mask`, where the low-rank update BA is needed at W's kept positions only.

Backward makes the sum again, so autograd holds the factors and the input, and nothing of the weight's size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ...compat.torch_private import no_torch_function
from ..storage import PackedStorage
from ..subclass import SparseTensor
from ..view import wrap_like
from .autograd_nodes import writable
from .operands import ProductSpec, in_dtype, operands_fit, product_spec
from .products import product, product_backward
from .shortcuts import product_dtype, shortcut_applies


class Update(NamedTuple):
    """The update `scale * b @ a`, where `a` is (rank, inputs) and `b` is (outputs, rank)."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float


def kept_update(weight: SparseTensor, update: Update, *, transposed: bool) -> torch.Tensor:
    """Return values for the weight's pattern that hold the update, in at least float32.

    The weight is (outputs, inputs) or, if `transposed`, the other way round.
    """
    pattern, dtype = weight._packed.pattern, torch.promote_types(update.a.dtype, torch.float32)
    dtype = torch.promote_types(dtype, weight.dtype)
    a, b = in_dtype(update.a.detach(), dtype), in_dtype(update.b.detach(), dtype).t() * update.scale
    spec = product_spec(weight, transposed=transposed)
    if spec is None:  # Nothing is pruned, so the values are the matrix, in its memory order.
        matrix = a.t() @ b if transposed == weight.is_contiguous() else b.t() @ a
        return pattern.gather(matrix.flatten())
    # BA is the gradient that a product would have, with A's rows for its input and B's columns for `grad`.
    like = a.new_empty(pattern.slots)
    return product_backward(pattern, like, b.contiguous(), a.contiguous(), False, *spec)[1]  # type: ignore[no-any-return]


def with_update(values: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """Return the sum in the dtype of the values, rounded once. `change` is used up."""
    return in_dtype(change.add_(values), values.dtype)


def low_rank_linear(
    x: torch.Tensor,
    weight: SparseTensor,
    bias: torch.Tensor | None,
    updates: Sequence[Update],
    *,
    transposed: bool,
    with_weight: bool,
) -> torch.Tensor:
    """Compute a linear layer whose matrix is the masked updates, added in turn to the weight.

    Args:
        x: the input, with its features last.
        weight: a packed parameter, (outputs, inputs) or, if `transposed`, the other way round.
        bias: added to the result.
        updates: at least one.
        transposed: whether the weight is input-major, as Hugging Face's `Conv1D` has it.
        with_weight: whether the weight's values count. Otherwise it only gives the mask.
    """
    with no_torch_function():
        spec = product_spec(weight, transposed=transposed)
        dtype = product_dtype(weight, x, bias) if shortcut_applies(weight) else None
        if spec and dtype and operands_fit(spec, x, bias, weight.device):
            x, bias = in_dtype(x, dtype), None if bias is None else in_dtype(bias, dtype)
            how = _How(spec, transposed, with_weight, [update.scale for update in updates])
            factors = [factor for update in updates for factor in (update.a, update.b)]
            return _LowRankProduct.apply(x, weight, bias, how, *factors)  # type: ignore[no-any-return]
    # As under `torch.func`, or where nothing is pruned: torch's own ops do it, on a dense update.
    matrix, mask = (weight.t(), weight.mask().t()) if transposed else (weight, weight.mask())
    matrix = matrix if with_weight else torch.zeros_like(mask, dtype=weight.dtype)
    for a, b, scale in updates:
        matrix = ((b * scale) @ a * mask + matrix).to(weight.dtype)
    return F.linear(x, matrix, bias)


class _How(NamedTuple):
    """What a `_LowRankProduct` takes beside its tensors."""

    spec: ProductSpec
    transposed: bool
    with_weight: bool
    scales: list[float]

    def updates(self, factors: Sequence[torch.Tensor]) -> list[Update]:
        return [Update(*parts) for parts in zip(factors[::2], factors[1::2], self.scales)]

    def values(self, weight: SparseTensor, factors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the packed values of the matrix. They are those that merging the updates would give."""
        values = weight._packed.values if self.with_weight else None
        for update in self.updates(factors):
            change = kept_update(weight, update, transposed=self.transposed)
            values = in_dtype(change, weight.dtype) if values is None else with_update(values, change)
        assert values is not None
        return values


class _LowRankProduct(torch.autograd.Function):
    """The autograd node of `low_rank_linear`. Its last arguments are each update's `a` and `b`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: SparseTensor,
        bias: torch.Tensor | None,
        how: _How,
        *factors: torch.Tensor,
    ) -> torch.Tensor:
        # A saved-tensor hook could give the weight back dense, so it is kept here.
        ctx.how, ctx.weight, ctx.version = how, weight, weight._version
        ctx.save_for_backward(x, *factors)
        return writable(product(weight._packed.pattern, how.values(weight, factors), x, bias, *how.spec))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, *factors), how, weight = ctx.saved_tensors, ctx.how, ctx.weight
        for_x, for_weight, for_bias, _, *for_factors = ctx.needs_input_grad
        with no_torch_function():
            if weight._version != ctx.version:
                raise RuntimeError(f"{weight._packed.describe()} was changed between forward and backward")
            pattern, for_weight = weight._packed.pattern, for_weight and how.with_weight
            values = how.values(weight, factors) if for_x else weight._packed.values
            operand = x if for_weight or any(for_factors) else None
            x_grad, values_grad = product_backward(pattern, values, grad, operand, for_x, *how.spec)
            del values
            factor_grads: list[torch.Tensor | None] = [None] * len(factors)
            if any(for_factors):
                other_way = how.spec._replace(transposed=not how.spec.transposed)
                factor_grads = []
                for a, b, scale in how.updates(factors):
                    a_grad = product(pattern, values_grad, b.t().contiguous(), None, *other_way)
                    b_grad = product(pattern, values_grad, a.contiguous(), None, *how.spec).t()
                    factor_grads += [a_grad * scale, b_grad * scale]
            weight_grad = None
            if for_weight:
                weight_grad = wrap_like(weight, PackedStorage(pattern, values_grad, mask_locked=True))
            bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None
            return x_grad if for_x else None, weight_grad, bias_grad, None, *factor_grads
