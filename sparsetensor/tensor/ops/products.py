"""The forward and backward of a packed matrix times a dense tensor, as functions of plain tensors.

A `ProductPlan` chooses among three ways to compute the product:

- For a few tokens, a sparse kernel that was prepared for this matrix and this number of tokens.
- For many tokens, the backend's tiled sparse kernels, which also compute the weight's gradient.
- The dense route, which unpacks the matrix into a temporary dense copy and calls the vendor's GEMM.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ...backends import Matrix, backend_for
from ...backends.allocation import temporary, with_huge_pages
from ...backends.interface import PreparedProduct, ProductKind
from ...backends.overrides import Route, forced_choices
from ...backends.routes import product_kernels, takes_sparse_route
from ...compat.torch_private import is_materialized, materialized, needs_dispatcher, no_autocast
from ..pattern import Pattern, custom_op
from ..subclass import SparseTensor
from . import repeats
from .dense_products import dense_product, gather_part, outer_sum
from .operands import ProductSpec, in_dtype, output_shape, product_spec

# The product, and the gradient for the matrix's values. Each is None if it was not requested.
_Results = tuple[torch.Tensor | None, torch.Tensor | None]
# A plan caches its choice for this many input shapes. When the cache is full, it is emptied.
_MAX_CACHED_SHAPES = 64
_DENSE, _SPARSE = Route.DENSE, Route.SPARSE


class _Choice(NamedTuple):
    """How a plan multiplies inputs of one shape. `way` is a prepared kernel for a few tokens, or a route."""

    way: PreparedProduct | Route
    out_shape: tuple[int, ...]


class ProductPlan:
    """Runs the products with one packed matrix, and caches which kernel to use for each input shape.

    A pattern has a separate plan for each `ProductSpec`, each pair of value and input dtypes, and each result
    of `forced_choices`, which can force a route.

    On a GPU or with a small weight, choosing the kernel takes longer than running it, and a layer repeats the
    same product many times. So each pattern caches its plans. A plan references neither the pattern nor any
    values, so all weights with that mask can share it. A plan examines the values, and the input's shape and
    layout, on every call. `repeats.py` shortens that work for a few tokens.
    """

    def __init__(self, pattern: Pattern, spec: ProductSpec, dtype: torch.dtype) -> None:
        self.spec = spec
        # The gradient for the input is the product with the transposed matrix.
        self._backward_spec = spec._replace(transposed=not spec.transposed)
        self._backend = backend_for(pattern.device)
        self._kernels = kernels = product_kernels(pattern.device)
        self._dense_dtype = dtype if kernels is None else kernels.dense_dtype(dtype)
        self._linear = F.linear if kernels is None else kernels.dense_linear
        self._linear_into_temporary = (
            F.linear if kernels is None else partial(kernels.dense_linear, short_lived=True)
        )
        self._choices: dict[tuple[torch.Size, bool, bool], _Choice] = {}

    def forward(
        self, pattern: Pattern, values: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the product plus the bias, as a contiguous tensor of x's dtype."""
        if results := self._sparse(pattern, values, x, bias, self.spec):
            return results[0]  # type: ignore[return-value]
        wide_x = in_dtype(x, self._dense_dtype)
        wide_bias = None if bias is None else in_dtype(bias, self._dense_dtype)
        with no_autocast():  # The caller has chosen the dtypes.
            return in_dtype(self._dense(pattern, values, wide_x, wide_bias, self.spec), x.dtype)

    def remember(
        self,
        pattern: Pattern,
        key: Hashable,
        values: torch.Tensor,
        x: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> None:
        """After `forward`, let `repeats.repeat` run that product again, if it was one of a few tokens."""
        way, shape = self._choices.get((x.shape, self.spec.transposed, True), (_DENSE, ()))
        operands = (values, x) if bias is None else (values, x, bias)
        if not isinstance(way, Route) and all(map(is_materialized, operands)):
            repeats.remember(pattern, key, operands, way, shape)

    def backward(
        self,
        pattern: Pattern,
        values: torch.Tensor,
        grad: torch.Tensor,
        x: torch.Tensor | None,
        needs_x_grad: bool,
    ) -> _Results:
        """Return the gradient for x if `needs_x_grad`, and the gradient for the values if x is given."""
        spec = self._backward_spec
        if results := self._sparse(pattern, values, grad, None, spec, other=x, needs_product=needs_x_grad):
            return results
        x_grad = values_grad = None
        wide_grad = in_dtype(grad, self._dense_dtype)
        with no_autocast():
            if needs_x_grad:
                x_grad = in_dtype(self._dense(pattern, values, wide_grad, None, spec), grad.dtype)
            if x is not None:
                wide_x = in_dtype(x, self._dense_dtype)
                left, right = (wide_grad, wide_x) if spec.transposed else (wide_x, wide_grad)
                dense = outer_sum(
                    left, right, features_last=spec.features_last, linear=self._linear_into_temporary
                )
                values_grad = gather_part(pattern, dense, spec.start, values.dtype)
        return x_grad, values_grad

    def _dense(
        self,
        pattern: Pattern,
        values: torch.Tensor,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        spec: ProductSpec,
    ) -> torch.Tensor:
        """Compute the product on the dense route: unpack the matrix in x's dtype, and call the GEMM."""
        start, rows, columns, transposed, features_last = spec
        shape, stride = ((columns, rows), (1, columns)) if transposed else ((rows, columns), (columns, 1))
        self._backend.scatter(values, pattern, matrix := temporary(x, shape, stride), start)
        return dense_product(matrix, x, bias, features_last=features_last, linear=self._linear)

    def _sparse(
        self,
        pattern: Pattern,
        values: torch.Tensor,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        spec: ProductSpec,
        *,
        other: torch.Tensor | None = None,
        needs_product: bool = True,
    ) -> _Results | None:
        """Compute the product on the sparse route, or return None if the dense route must be used.

        `other` has the shape of the product. If it is given, the second result is the product of `other` and
        x at the kept positions only (an SDDMM), which is the gradient for the values.
        """
        key = x.shape, spec.transposed, other is None
        if (choice := self._choices.get(key)) is None:
            if len(self._choices) >= _MAX_CACHED_SHAPES:
                self._choices = {}
            way = self._choose(Matrix(pattern, values, *spec[:3]), x, spec, only_product=other is None)
            choice = self._choices[key] = _Choice(way, output_shape(x, spec))
        way, shape = choice
        if way is _DENSE:
            return None
        x = materialized(x)
        bias = None if bias is None else materialized(bias)
        if way is not _SPARSE:
            way(values, x, bias, result := x.new_empty(*shape))  # type: ignore[operator]
            return result, None
        if other is not None and (other.shape, other.dtype, other.device) != (shape, x.dtype, x.device):
            return None  # The saved input was replaced after forward. PyTorch's op will raise the error.
        # The input can be empty, as when an expert in a mixture of experts receives no token. The check is
        # made here, at run time, because a tracer may not know the number of tokens.
        if x.numel() == 0:
            return x.new_empty(shape), None if other is None else torch.zeros_like(values)
        assert self._kernels is not None
        out = with_huge_pages(x.new_empty(*shape)) if needs_product else None
        values_grad = None if other is None else torch.empty_like(values)
        done = self._kernels.multiply(
            Matrix(pattern, values, *spec[:3]),
            x,
            transposed=spec.transposed,
            length=1 if spec.features_last else x.shape[-1],
            bias=bias,
            out=out,
            other_operand=None if other is None else materialized(other),
            values_grad=values_grad,
        )
        return (out, values_grad) if done else None

    def _choose(
        self, matrix: Matrix, x: torch.Tensor, spec: ProductSpec, *, only_product: bool
    ) -> PreparedProduct | Route:
        """Return the kernel for a few tokens, or else the route. The sparse route means the tiled kernels."""
        kernels, dtype, transposed = self._kernels, x.dtype, spec.transposed
        tokens = x.numel() // (spec.rows if transposed else spec.columns)
        is_plain = only_product and (spec.features_last or x.shape[-1] == 1)
        kind = ProductKind.PLAIN if is_plain else ProductKind.GENERAL
        if not (kernels and takes_sparse_route(kernels, matrix, dtype, tokens, kind, transposed=transposed)):
            return _DENSE
        if is_plain and tokens:
            return kernels.prepare_product(matrix, dtype, tokens, transposed=transposed) or _SPARSE
        return _SPARSE


class _DeferredPlan(NamedTuple):
    """A stand-in plan that goes through the custom ops, which validate the values and find the real plan.

    It is used if the weight is being traced, is not mask-locked, or has values that a kernel cannot read
    directly.
    """

    spec: ProductSpec

    def forward(self, *arguments: Any) -> torch.Tensor:
        return product(*(arguments + self.spec))

    def backward(self, *arguments: Any) -> _Results:
        return product_backward(*(arguments + self.spec))


AnyPlan = ProductPlan | _DeferredPlan


def plan_for(
    weight: SparseTensor, dtype: torch.dtype, *, transposed: bool, features_last: bool
) -> AnyPlan | None:
    """Return the plan for the product with `weight`, or with `weight.T` if `transposed`.

    Return None if no kernel can read the weight as a matrix.
    """
    storage = weight._packed
    pattern, values = storage.pattern, storage.values
    is_ready = not needs_dispatcher(values) and values.is_contiguous() and values.numel() == pattern.slots
    if not (is_ready and storage.mask_locked):
        spec = product_spec(weight, transposed=transposed, features_last=features_last)
        return spec and _DeferredPlan(spec)
    # The cache key holds the weight's layout instead of its `ProductSpec`, because computing the spec on
    # every call would add several percent to a step's host time.
    view = weight._order or (weight.shape, weight.stride(), weight.storage_offset(), weight.dtype)
    key = view, transposed, features_last, values.dtype, dtype, forced_choices()
    plan: ProductPlan | None = pattern.tables.get(key)
    if plan is None and (spec := product_spec(weight, transposed=transposed, features_last=features_last)):
        plan = pattern.table(key, partial(_cached_plan, pattern, values, spec, dtype))
    return plan


def _cached_plan(
    pattern: Pattern, values: torch.Tensor, spec: ProductSpec, dtype: torch.dtype
) -> ProductPlan:
    """Return the plan for a spec. The custom ops find it this way, because they receive no weight."""
    pattern.check(values, pattern.slots)
    key = spec, values.dtype, dtype, forced_choices()
    return pattern.table(key, lambda: ProductPlan(pattern, spec, dtype))


# The two ops below expose a plan's `forward` and `backward` to `torch.compile`. An op's schema cannot contain
# a named tuple, so they receive the fields of a `ProductSpec` as separate arguments.
_SPEC_SCHEMA = "SymInt start, SymInt rows, SymInt columns, bool transposed, bool features_last"


@custom_op(
    f"(Tensor values, Tensor x, Tensor? bias, {_SPEC_SCHEMA}) -> Tensor",
    lambda nnz, values, x, bias, *spec: x.new_empty(output_shape(x, ProductSpec(*spec))),
)
def product(
    pattern: Pattern, values: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None, *spec: int
) -> torch.Tensor:
    """Compute a product plus the bias, in x's dtype. Under autocast the values have a different dtype."""
    key = spec, forced_choices()
    if (out := repeats.repeat(pattern, key, values, x, bias)) is None:
        plan = _cached_plan(pattern, values, ProductSpec._make(spec), x.dtype)
        out = plan.forward(pattern, materialized(values), x, bias)
        plan.remember(pattern, key, values, x, bias)
    return out


def _fake_backward(
    nnz: int,
    values: torch.Tensor,
    grad: torch.Tensor,
    x: torch.Tensor | None,
    needs_x_grad: bool,
    *fields: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return empty tensors like the results of `product_backward`, for a tracer."""
    spec = ProductSpec._make(fields)
    shape = output_shape(grad, spec._replace(transposed=not spec.transposed))
    return grad.new_empty(shape if needs_x_grad else 0), values.new_empty(0 if x is None else nnz + 1)


@custom_op(
    f"(Tensor values, Tensor grad, Tensor? x, bool needs_x_grad, {_SPEC_SCHEMA}) -> (Tensor, Tensor)",
    _fake_backward,
)
def product_backward(
    pattern: Pattern,
    values: torch.Tensor,
    grad: torch.Tensor,
    x: torch.Tensor | None,
    needs_x_grad: bool,
    *spec: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of `product` for x and for the values. A gradient that is not needed is empty."""
    plan = _cached_plan(pattern, values, ProductSpec._make(spec), grad.dtype)
    x_grad, values_grad = plan.backward(pattern, materialized(values), grad, x, needs_x_grad)
    if x_grad is None:
        x_grad = grad.new_empty(0)
    if values_grad is None:
        values_grad = values.new_empty(0)
    return x_grad, values_grad
