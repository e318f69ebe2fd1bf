"""The autograd nodes of a matrix product and an embedding lookup. Both return a packed weight gradient."""

import torch

from ...compat.torch_private import AutogradContext, is_batched, is_view, never_compiled, no_torch_function
from ..storage import PackedStorage
from ..subclass import SparseTensor
from ..view import wrap_like
from .dense_products import dense_product, outer_sum
from .lookups import dense_lookup_backward, lookup, lookup_backward
from .operands import ProductSpec, is_ordinary
from .products import AnyPlan, plan_for


def packed_gradient(weight: SparseTensor, values: torch.Tensor) -> SparseTensor:
    """Wrap a gradient's values as a tensor with the weight's pattern and geometry.

    If the weight is a view of a parameter, the result is the same view of a gradient for the whole parameter.
    The view's backward then turns it into the gradient of the whole parameter.
    """
    return wrap_like(weight, PackedStorage(weight._packed.pattern, values, mask_locked=True))


def writable(output: torch.Tensor) -> torch.Tensor:
    """Detach an output that is a view, because autograd forbids writing to a view that a Function returns."""
    return output.detach() if is_view(output) else output


class Product(torch.autograd.Function):
    """The autograd node of a product with a packed matrix.

    It computes in x's dtype. Under autocast the weight has a different dtype, and the kernel converts the
    weight's values as it reads them.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: torch.Tensor,
        weight: SparseTensor,
        bias: torch.Tensor | None,
        plan: AnyPlan,
        transposes_weight: bool,
    ) -> torch.Tensor:
        """Compute the product with the matrix `weight.T` if `transposes_weight`, and otherwise `weight`.

        `transposes_weight` differs from `plan.spec.transposed` when the weight is itself a transposed view of
        its buffer.
        """
        ctx.spec, ctx.transposes_weight = plan.spec, transposes_weight
        _, needs_weight_grad, _, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight_grad else None, weight)
        storage = weight._packed
        return writable(plan.forward(storage.pattern, storage.values, x, bias))

    @staticmethod
    @never_compiled
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        # Activation checkpointing recomputes during this read, so `__torch_function__` must still be enabled.
        x, weight = ctx.saved_tensors
        with no_torch_function():
            return *_product_gradients(ctx, grad, x, weight), None, None


def _product_gradients(
    ctx: AutogradContext, grad: torch.Tensor, x: torch.Tensor | None, weight: SparseTensor
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """Return a `Product`'s gradients for x, the weight and the bias. x is None for a frozen weight."""
    needs_x_grad, _, needs_bias_grad, _, _ = ctx.needs_input_grad
    spec = ctx.spec
    x_grad = weight_grad = bias_grad = None
    if needs_bias_grad:
        feature_dim = grad.dim() - (1 if spec.features_last else 2)
        others = [dim for dim in range(grad.dim()) if dim != feature_dim]
        bias_grad = grad.sum(others) if others else grad
    plan = None
    if not _needs_torch_ops(grad, weight):  # The forced route may have changed since forward.
        plan = plan_for(
            weight, grad.dtype, transposed=ctx.transposes_weight, features_last=spec.features_last
        )
    if x is not None and (plan is None or weight._packed.gradient_is_observed):
        # Compute the weight's gradient dense. Setting x to None keeps the code below from computing it again.
        left, right = (x, grad) if ctx.transposes_weight else (grad, x)
        weight_grad = outer_sum(left, right, features_last=spec.features_last).reshape(weight.shape)
        x = None
    if plan is None and needs_x_grad:
        matrix = weight.to(grad.dtype).reshape(weight.shape[:2])
        matrix = matrix if ctx.transposes_weight else matrix.t()
        x_grad = dense_product(matrix, grad, None, features_last=spec.features_last)
    elif plan is not None and (needs_x_grad or x is not None):
        storage = weight._packed
        x_grad, values_grad = plan.backward(storage.pattern, storage.values, grad, x, needs_x_grad)
        if x is not None and values_grad is not None:
            weight_grad = packed_gradient(weight, values_grad)
    return x_grad if needs_x_grad else None, weight_grad, bias_grad


class Lookup(torch.autograd.Function):
    """The autograd node of `lookup`."""

    @staticmethod
    def forward(
        ctx: AutogradContext, ids: torch.Tensor, weight: SparseTensor, padding_id: int, spec: ProductSpec
    ) -> torch.Tensor:
        # Backward needs only the weight's layout. The weight is not saved with `save_for_backward`, so that a
        # later write to it raises no error.
        ctx.padding_id, ctx.spec = padding_id, spec
        ctx.weight, ctx.pattern = weight, weight._packed.pattern
        ctx.save_for_backward(ids)
        return writable(lookup(ctx.pattern, weight._packed.values, ids, spec.start, spec.rows, spec.columns))

    @staticmethod
    @never_compiled
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        (ids,) = ctx.saved_tensors
        weight, spec = ctx.weight, ctx.spec
        with no_torch_function():
            storage = weight._packed
            if (
                _needs_torch_ops(grad, weight)
                or storage.pattern is not ctx.pattern
                or storage.gradient_is_observed
            ):
                return None, dense_lookup_backward(grad, ids, spec.rows, ctx.padding_id), None, None
            values_grad = lookup_backward(
                ctx.pattern, grad, ids, ctx.padding_id, spec.start, spec.rows, spec.columns
            )
            return None, packed_gradient(weight, values_grad), None, None


def _needs_torch_ops(grad: torch.Tensor, weight: torch.Tensor) -> bool:
    """Return whether backward must use PyTorch's own ops instead of the library's kernels.

    It must if it is itself being differentiated or batched, or if a kernel cannot read its tensors. For
    example, a saved-tensor hook such as `save_on_cpu` may return the weight as a dense tensor.
    """
    return (
        torch.is_grad_enabled()
        or is_batched(grad)
        or not is_ordinary(grad, weight.device)
        or not isinstance(weight, SparseTensor)
    )
