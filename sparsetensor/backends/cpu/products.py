"""The choice among this backend's products."""

import torch

from ..interface import Matrix, ProductKind, ReadyProduct
from . import costs, tiled
from .few_tokens import FewTokens
from .floats import STORED_AS


def _can_read(matrix: Matrix, dtype: torch.dtype) -> bool:
    return dtype in STORED_AS and matrix.values.dtype in STORED_AS


def sparse_pays(matrix: Matrix, dtype: torch.dtype, tokens: int, kind: ProductKind) -> bool:
    if not _can_read(matrix, dtype):
        return False
    if kind is ProductKind.CONVOLUTION:
        return costs.convolution_pays(matrix, dtype)
    ours = costs.by_tiles(matrix, dtype, tokens)
    if kind is ProductKind.PLAIN:
        ours = min(ours, costs.by_few_tokens(matrix, dtype, tokens))
    return ours <= costs.by_dense_copy(dtype, tokens)


def ready_product(matrix: Matrix, transposed: bool, dtype: torch.dtype, tokens: int) -> ReadyProduct | None:
    if _can_read(matrix, dtype) and costs.by_few_tokens(matrix, dtype, tokens) <= costs.by_tiles(
        matrix, dtype, tokens
    ):
        return FewTokens(matrix, transposed, dtype, tokens)
    return None


def multiply(
    matrix: Matrix,
    transposed: bool,
    length: int,
    source: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    partner: torch.Tensor | None,
    sampled: torch.Tensor | None,
) -> bool:
    if partner is None and length == 1 and out is not None:
        tokens = source.numel() // (matrix.rows if transposed else matrix.columns)
        if ready := ready_product(matrix, transposed, source.dtype, tokens):
            ready(matrix.values, source, bias, out)
            return True
    return _can_read(matrix, source.dtype) and tiled.multiply(
        matrix, transposed, length, source, bias, out, partner, sampled
    )
