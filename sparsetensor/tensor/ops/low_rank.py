"""Linear layers with the matrix `W + (BA) * mask`, for LoRA adapters that keep the weight sparse.

The low-rank update BA is computed only at W's kept positions. Backward recomputes the sum, so autograd saves
only the factors and the input, and no new tensor of the weight's size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ...compat.torch_private import no_torch_function
from ..subclass import SparseTensor
from .autograd_nodes import packed_gradient, writable
from .operands import ProductSpec, in_dtype, operands_fit, product_spec
from .products import product, product_backward
from .shortcuts import product_dtype, shortcut_applies


class Update(NamedTuple):
    """The update `scale * b @ a`, where `a` is (rank, inputs) and `b` is (outputs, rank)."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float


def kept_update(weight: SparseTensor, update: Update, *, transposed: bool) -> torch.Tensor:
    """Return the update's entries at the weight's kept positions, as packed values in at least float32.

    The weight's shape is (outputs, inputs), or (inputs, outputs) if `transposed`.
    """
    pattern = weight._packed.pattern
    dtype = torch.promote_types(torch.promote_types(update.a.dtype, torch.float32), weight.dtype)
    a = in_dtype(update.a.detach(), dtype)
    b = in_dtype(update.b.detach(), dtype).t() * update.scale
    spec = product_spec(weight, transposed=transposed)
    if spec is None:  # Nothing is pruned, so the values are the matrix, in its memory order.
        matrix = a.t() @ b if transposed == weight.is_contiguous() else b.t() @ a
        return pattern.gather(matrix.flatten())
    # BA equals the weight gradient of a product whose inputs are A's rows and whose output gradients are B's
    # columns. So the kernel for that gradient (an SDDMM) computes it.
    like = a.new_empty(pattern.slots)
    return product_backward(pattern, like, b.contiguous(), a.contiguous(), False, *spec)[1]  # type: ignore[no-any-return]


def with_update(values: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """Return `values + change` in the dtype of `values`, rounded once. `change` is overwritten."""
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
    """Compute a linear layer whose matrix is the weight plus each masked update, added in order.

    Args:
        x: the input, with its features last.
        weight: a packed parameter of shape (outputs, inputs), or (inputs, outputs) if `transposed`.
        bias: added to the result.
        updates: the low-rank updates. There must be at least one.
        transposed: whether the weight is input-major, as in Hugging Face's `Conv1D`.
        with_weight: whether to add the weight's values. If False, only the weight's mask is used.
    """
    with no_torch_function():
        spec = product_spec(weight, transposed=transposed)
        dtype = product_dtype(weight, x, bias) if shortcut_applies(weight) else None
        if spec and dtype and operands_fit(spec, x, bias, weight.device):
            x = in_dtype(x, dtype)
            bias = None if bias is None else in_dtype(bias, dtype)
            options = _LowRankOptions(spec, transposed, with_weight, [update.scale for update in updates])
            factors = [factor for update in updates for factor in (update.a, update.b)]
            return _LowRankProduct.apply(x, weight, bias, options, *factors)  # type: ignore[no-any-return]
    # No kernel applies, for example under `torch.func` or if nothing is pruned. Use a dense update.
    matrix, mask = (weight.t(), weight.mask().t()) if transposed else (weight, weight.mask())
    matrix = matrix if with_weight else torch.zeros_like(mask, dtype=weight.dtype)
    for a, b, scale in updates:
        matrix = ((b * scale) @ a * mask + matrix).to(weight.dtype)
    return F.linear(x, matrix, bias)


class _LowRankOptions(NamedTuple):
    """The arguments of a `_LowRankProduct` that are not tensors."""

    spec: ProductSpec
    transposed: bool
    with_weight: bool
    scales: list[float]

    def updates(self, factors: Sequence[torch.Tensor]) -> list[Update]:
        return [Update(*parts) for parts in zip(factors[::2], factors[1::2], self.scales)]

    def values(self, weight: SparseTensor, factors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the layer's matrix as packed values, exactly as merging the updates would compute them."""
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
        options: _LowRankOptions,
        *factors: torch.Tensor,
    ) -> torch.Tensor:
        # The weight is not saved with `save_for_backward`, because a saved-tensor hook could return it dense.
        ctx.options, ctx.weight, ctx.version = options, weight, weight._version
        ctx.save_for_backward(x, *factors)
        values = options.values(weight, factors)
        return writable(product(weight._packed.pattern, values, x, bias, *options.spec))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, *factors = ctx.saved_tensors
        options, weight = ctx.options, ctx.weight
        for_x, for_weight, for_bias, _, *for_factors = ctx.needs_input_grad
        with no_torch_function():
            if weight._version != ctx.version:
                raise RuntimeError(f"{weight._packed.describe()} was changed between forward and backward")
            pattern, spec = weight._packed.pattern, options.spec
            for_weight = for_weight and options.with_weight
            values = options.values(weight, factors) if for_x else weight._packed.values
            operand = x if for_weight or any(for_factors) else None
            x_grad, values_grad = product_backward(pattern, values, grad, operand, for_x, *spec)
            del values
            factor_grads: list[torch.Tensor | None] = [None] * len(factors)
            if any(for_factors):
                transposed_spec = spec._replace(transposed=not spec.transposed)
                factor_grads = []
                for a, b, scale in options.updates(factors):
                    a_grad = product(pattern, values_grad, b.t().contiguous(), None, *transposed_spec)
                    b_grad = product(pattern, values_grad, a.contiguous(), None, *spec).t()
                    factor_grads += [a_grad * scale, b_grad * scale]
            weight_grad = packed_gradient(weight, values_grad) if for_weight else None
            bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None
            return x_grad if for_x else None, weight_grad, bias_grad, None, *factor_grads
