"""The "cpu" backend's `SparseProducts`: the choice between the kernels for a few tokens and for many."""

from typing import Any

import torch

from ..interface import Matrix, PreparedProduct, ProductKind
from . import costs, tiled
from .few_tokens import FewTokens
from .floats import STORED_AS


def _can_read(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Return whether the kernels can convert both the operands' dtype and the values' on this CPU."""
    return dtype in STORED_AS and matrix.values.dtype in STORED_AS


def sparse_pays(
    matrix: Matrix, dtype: torch.dtype, tokens: int, kind: ProductKind, *, transposed: bool
) -> bool:
    if not _can_read(matrix, dtype):
        return False
    if kind is ProductKind.CONVOLUTION:
        return costs.tiles_beat_convolution(matrix, dtype)
    sparse_cost = costs.by_tiles(matrix, dtype, tokens)
    if kind is ProductKind.PLAIN:
        sparse_cost = min(sparse_cost, costs.by_few_tokens(matrix, dtype, tokens))
    return sparse_cost <= costs.by_dense_copy(dtype, tokens)


def prepare_product(
    matrix: Matrix, dtype: torch.dtype, tokens: int, *, transposed: bool
) -> PreparedProduct | None:
    if not _can_read(matrix, dtype):
        return None
    if costs.few_tokens_beat_tiles(matrix, dtype, tokens):
        return FewTokens(matrix, dtype, tokens, transposed=transposed)
    return None


def multiply(matrix: Matrix, source: torch.Tensor, **options: Any) -> bool:
    return _can_read(matrix, source.dtype) and tiled.multiply(matrix, source, **options)
