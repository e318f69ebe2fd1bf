"""The short way for a layer's product, which is called again and again with the same weight.

On a GPU, or with a small weight, the checks and choices of `weight_product` take longer than the product. So
they are made once for each view of a weight, and the pattern keeps the outcome, with its kernels prepared.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...backends import Matrix, backend_for
from ...backends.interface import MOST_FEW_TOKENS, PreparedCopies, PreparedProduct, ProductKind
from ...backends.overrides import forced_choices
from ...backends.routes import product_kernels, sparse_route_is_forced, takes_sparse_route
from ...compat.torch_private import is_legacy_batch, materialized, ops_are_intercepted
from ..pattern import Pattern
from ..subclass import SparseTensor
from .products import PLAIN_TYPES, ProductSpec, is_plain, matrix_view, output_shape, product


class _FewTokens(NamedTuple):
    """The kernel that was chosen for one shape of input, and its output's shape."""

    run: PreparedProduct
    out_shape: tuple[int, ...]


class CachedProduct:
    """The product `x @ M.T + bias` with one view M of a pattern's matrix.

    It holds neither values nor the pattern, which holds it. So it serves any weight with that mask.
    All of its calls have the same dtypes.
    """

    def __init__(self, pattern: Pattern, spec: ProductSpec) -> None:
        start, rows, columns, transposed, _ = spec
        self.spec = spec
        self._device, self._device_type = pattern.device, pattern.device_type
        self._outputs, self._inputs = (columns, rows) if transposed else (rows, columns)
        self._shape, self._strides = (
            (self._outputs, self._inputs),
            (1, columns) if transposed else (columns, 1),
        )
        self._bias_shape, self._few_entries = (self._outputs,), MOST_FEW_TOKENS * self._inputs
        self._few_tokens: dict[torch.Size, _FewTokens | None] = {}
        # A GPU takes the dense route for all but a few tokens, so that is prepared too.
        self._scatter = self._gather = None
        backend = backend_for(pattern.device)
        if isinstance(backend, PreparedCopies) and not sparse_route_is_forced():
            self._scatter = backend.prepare_scatter(pattern, start, rows * columns)
            if rows * columns == pattern.numel:
                self._gather = backend.prepare_gather(pattern)

    def accepts(self, x: torch.Tensor, bias: torch.Tensor | None) -> bool:
        """Return whether the operands are plain tensors that fit. Their dtypes are the caller's to check."""
        return (
            is_plain(x, self._device)
            and x.ndim > 0
            and x.shape[-1] == self._inputs
            and x.is_contiguous()
            and (bias is None or (is_plain(bias, self._device) and bias.shape == self._bias_shape))
        )

    def forward(
        self, pattern: Pattern, values: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Compute the product of operands that it accepts, as `product` does."""
        few = None
        if 0 < x.numel() <= self._few_entries:
            if (shape := x.shape) not in self._few_tokens:
                self._few_tokens[shape] = self._choose_kernel(pattern, values, x)
            few = self._few_tokens[shape]
        if few is not None:
            out = x.new_empty(*few.out_shape)
            few.run(values, materialized(x), None if bias is None else materialized(bias), out)
            return out
        if self._scatter is None:
            return product(pattern, values, x, bias, *self.spec)
        if bias is not None and x.ndim != 2:
            matrix = x.new_empty_strided(self._shape, self._strides)
            self._scatter(values, matrix)
            return F.linear(x, matrix, bias)
        # These are the ops that `F.linear` would call, without its view of the matrix.
        transpose = x.new_empty_strided(self._shape[::-1], self._strides[::-1])
        self._scatter(values, transpose)
        return x.matmul(transpose) if bias is None else torch.addmm(bias, x, transpose)

    def _choose_kernel(self, pattern: Pattern, values: torch.Tensor, x: torch.Tensor) -> _FewTokens | None:
        """Return the kernel for a few tokens, or None if the product should go another way."""
        start, rows, columns, transposed, _ = self.spec
        kernels, matrix = product_kernels(pattern.device), Matrix(pattern, values, start, rows, columns)
        tokens = x.numel() // self._inputs
        if kernels is None or not takes_sparse_route(
            kernels, matrix, x.dtype, tokens, ProductKind.PLAIN, transposed=transposed
        ):
            return None
        run = kernels.prepare_product(matrix, x.dtype, tokens, transposed=transposed)
        return None if run is None else _FewTokens(run, output_shape(x, self.spec))

    def backward(
        self, values: torch.Tensor, grad: torch.Tensor, x: torch.Tensor | None, *, for_x: bool, for_bias: bool
    ) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None] | None:
        """Return the gradients for x, the values and the bias, by the dense route. The values' needs x.

        It returns None if that route is not prepared, cannot take these tensors, or may not be the best.
        """
        scatter, gather = self._scatter, self._gather
        if scatter is None or gather is None or torch.is_autocast_enabled(self._device_type):
            return None
        if type(grad) is not torch.Tensor or grad.layout is not torch.strided or is_legacy_batch(grad):
            return None
        if x is None and grad.numel() <= MOST_FEW_TOKENS * self._outputs:
            return None  # The weight is frozen, so a fused product may do all the work.
        if x is not None and (type(x) not in PLAIN_TYPES or x.shape[-1] != self._inputs):
            return None  # The saved input has been replaced since forward.
        x_grad = values_grad = None
        flat = grad.ndim == 2
        grads = grad if flat else grad.reshape(-1, self._outputs)
        # This holds M, and then M's gradient, both in the order of the packed buffer.
        dense = grad.new_empty_strided(self._shape, self._strides)
        if for_x:
            scatter(values, dense)
            x_grad = grads.mm(dense) if flat else grads.mm(dense).view(*grad.shape[:-1], self._inputs)
        if x is not None:
            torch.mm(grads.t(), x if flat else x.reshape(-1, self._inputs), out=dense)
            values_grad = torch.empty_like(values)
            gather(dense, values_grad)
        return x_grad, values_grad, grads.sum(0) if for_bias else None


def cached_product(weight: SparseTensor, dtype: torch.dtype, *, transposed: bool) -> CachedProduct | None:
    """Return the product in this dtype whose M is `weight` or, if `transposed`, `weight.T`.

    It returns None if the call must go the long way. The values and the modes can change between calls, so
    they are checked on each.
    """
    storage = weight._packed
    values, pattern = storage.values, storage.pattern
    if not storage.mask_locked or type(values) is not torch.Tensor or ops_are_intercepted():
        return None
    if values.numel() != pattern.slots or not values.is_contiguous():
        return None
    view = weight._order or (weight.shape, weight.stride(), weight.storage_offset(), weight.dtype)
    key = view, transposed, values.dtype, dtype, forced_choices()
    cached = pattern.tables.get(key)
    if cached is None and not values.is_meta and (matrix := matrix_view(weight)) is not None:
        start, rows, columns, shows_transpose = matrix
        spec = ProductSpec(start, rows, columns, transposed != shows_transpose, features_last=True)
        cached = pattern.table(key, lambda: CachedProduct(pattern, spec))
    return cached
