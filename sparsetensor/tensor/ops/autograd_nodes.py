"""Products and lookups as single autograd nodes, whose backward gives the weight's gradient packed."""

from typing import Any

import torch

from ...compat.torch_private import is_batched, is_view, never_compiled, no_torch_function
from ..storage import PackedStorage
from ..subclass import SparseTensor, wrap_like, wrap_view
from .lookups import lookup, lookup_backward
from .products import Form, dense_product, is_ordinary, outer_sum, product, product_backward


def _gradient(weight: SparseTensor, values: torch.Tensor) -> SparseTensor:
    """For a view of a parameter this is the same view of a whole gradient, which autograd then undoes."""
    storage = PackedStorage(weight._packed.pattern, values, mask_locked=True)
    if weight._order is not None:
        return wrap_like(weight, storage)
    return wrap_view(storage, weight.shape, weight.stride(), weight.storage_offset(), weight.dtype)


def _writable(output: torch.Tensor) -> torch.Tensor:
    """Autograd forbids writing to a view that a Function returns."""
    return output.detach() if is_view(output) else output


class Product(torch.autograd.Function):
    """Computes in x's dtype. Under autocast the weight has another, and is converted as it is read."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: SparseTensor, bias: Any, form: Form, as_is: bool
    ) -> torch.Tensor:
        """`as_is`: the product's matrix is the weight as the caller sees it, not its transpose."""
        ctx.form, ctx.as_is = form, as_is
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        storage = weight._packed
        return _writable(product(storage.pattern, storage.values, x, bias, *form))

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors  # Outside the guard: a checkpoint recomputes here.
        with no_torch_function():
            (for_x, for_weight, for_bias), form = ctx.needs_input_grad[:3], ctx.form
            grad_x = grad_weight = grad_bias = None
            if for_bias:
                kept = grad.dim() - (1 if form.features_last else 2)
                others = [dim for dim in range(grad.dim()) if dim != kept]
                grad_bias = grad.sum(others) if others else grad
            by_torch = _needs_torch_ops(grad, weight)
            if for_weight and (by_torch or weight._packed.observer is not None):
                left, right = (grad, x) if ctx.as_is else (x, grad)
                grad_weight = outer_sum(left, right, form.features_last).reshape(weight.shape)
                x, for_weight = None, False
            if by_torch and for_x:
                matrix = weight.to(grad.dtype).reshape(weight.shape[:2])
                grad_x = dense_product(matrix.t() if ctx.as_is else matrix, grad, None, form.features_last)
            elif for_x or for_weight:
                storage = weight._packed
                grad_x, values = product_backward(storage.pattern, storage.values, grad, x, for_x, *form)
                grad_weight = _gradient(weight, values) if for_weight else grad_weight
            return grad_x if for_x else None, grad_weight, grad_bias, None, None


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: torch.Tensor, weight: SparseTensor, skip: int, matrix: tuple[int, ...]
    ) -> torch.Tensor:
        # Only the weight's layout is needed, so a later write to it must not count as a change.
        ctx.skip, ctx.matrix, ctx.weight, ctx.pattern = skip, matrix, weight, weight._packed.pattern
        ctx.save_for_backward(ids)
        return _writable(lookup(ctx.pattern, weight._packed.values, ids, *matrix))

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        (ids,), weight = ctx.saved_tensors, ctx.weight
        with no_torch_function():
            storage = weight._packed
            if _needs_torch_ops(grad, weight) or storage.pattern is not ctx.pattern or storage.observer:
                dense = torch.ops.aten.embedding_dense_backward(grad, ids, ctx.matrix[1], ctx.skip, False)
                return None, dense, None, None
            return (
                None,
                _gradient(weight, lookup_backward(ctx.pattern, grad, ids, ctx.skip, *ctx.matrix)),
                None,
                None,
            )


def _needs_torch_ops(grad: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether this backward is itself being differentiated or batched, or has been handed something odd.

    A saved-tensor hook, such as `save_on_cpu`, may give the weight back as any equal tensor.
    """
    return (
        torch.is_grad_enabled()
        or is_batched(grad)
        or not is_ordinary(grad, weight.device)
        or not isinstance(weight, SparseTensor)
    )
