"""This backend's `SparseProducts`: the choice between its kernels for a few tokens and those for many."""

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
    if _can_read(matrix, dtype) and costs.by_few_tokens(matrix, dtype, tokens) <= costs.by_tiles(
        matrix, dtype, tokens
    ):
        positions, values, start, rows, columns = matrix
        key = "few tokens", start, rows, columns, transposed, values.dtype, dtype, tokens
        return positions.table(key, lambda: FewTokens(matrix, dtype, tokens, transposed=transposed))
    return None


def multiply(
    matrix: Matrix,
    source: torch.Tensor,
    *,
    transposed: bool,
    length: int,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    other_operand: torch.Tensor | None = None,
    values_grad: torch.Tensor | None = None,
) -> bool:
    """Run `SparseProducts.multiply` by `FewTokens` where that is cheaper, and otherwise by tiles."""
    if other_operand is None and length == 1 and out is not None:
        tokens = source.numel() // (matrix.rows if transposed else matrix.columns)
        if prepared := prepare_product(matrix, source.dtype, tokens, transposed=transposed):
            prepared(matrix.values, source, bias, out)
            return True
    return _can_read(matrix, source.dtype) and tiled.multiply(
        matrix,
        source,
        transposed=transposed,
        length=length,
        bias=bias,
        out=out,
        other_operand=other_operand,
        values_grad=values_grad,
    )
