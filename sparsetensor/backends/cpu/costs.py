"""What a product would cost by each kernel. The cheapest one runs.

Only the shape, the density, the dtype and the CPU's features count, never a timing, so that ranks on equal
hardware choose alike, and so does every run. Costs are for one entry of the matrix. Their unit is what a
dense float32 product with AVX2 spends on it for one token. docs/performance.md has the measurements.
"""

import math
from functools import cache
from typing import NamedTuple

import torch

from ..interface import Matrix
from . import features, few_tokens
from .features import PATH, VectorPath
from .few_token_kernels import WORD
from .tiles import tile_shape
from .vendor import dense_dtype


class _VendorCost(NamedTuple):
    """What the vendor's dense product costs in one dtype."""

    # Its cost for each token.
    token: float
    # The density at which a tiled product of many tokens costs as much.
    break_even: float


# The cost of one group of tokens in `few_tokens`.
_GROUP = {
    VectorPath.VBMI2: 4.5,
    VectorPath.AVX512: 4.5,
    VectorPath.AVX2: 6.5,
    VectorPath.NEON: 10,
    VectorPath.PORTABLE: 50,
}
# The cost of the dense route's copy and the vendor's packing of it, for each of its bytes.
_COPY_ON_AMD, _COPY = 12, 18
# The cost of the tiled product's lists: for each entry, and for each kept one.
_LIST_ENTRY, _LIST_KEPT = 8, 60
# The cost of the transposes of one input or output feature, in kept weights.
_EDGE_ON_AMD, _EDGE = 4, 6
# oneDNN's convolutions are harder to beat than its matrix products.
_CONVOLUTION_BREAK_EVEN = 0.25


@cache
def _vendor_cost(dtype: torch.dtype) -> _VendorCost:
    """Return the cost of the vendor's product, for a dtype that it multiplies without converting."""
    if features.HAS_AMX if dtype is torch.bfloat16 else dtype is torch.float16 and features.HAS_AMX_FLOAT16:
        return _VendorCost(token=0.12, break_even=0.04)
    if dtype.itemsize == 2:
        has_dot = features.HAS_BFLOAT16_DOT and dtype is torch.bfloat16
        return _VendorCost(token=0.35, break_even=(0.42 if features.IS_AMD else 0.25) if has_dot else 0.15)
    width = dtype.itemsize / 4
    break_even = 0.52 if features.IS_AMD else 0.38 if features.HAS_AVX512 else 0.4
    return _VendorCost(token=0.6 * width if features.HAS_AVX512 else width, break_even=break_even)


def _effective_density(matrix: Matrix) -> float:
    """Return the share of kept entries, with the operands' transposes counted as more of them."""
    edge = _EDGE_ON_AMD if features.IS_AMD else _EDGE
    return matrix.positions.nnz / matrix.positions.numel + edge / matrix.rows + edge / matrix.columns


def by_dense_copy(dtype: torch.dtype, tokens: int) -> float:
    """Estimate the cost of the dense route: a scatter, and then the vendor's product."""
    dtype = dense_dtype(dtype)
    return (_COPY_ON_AMD if features.IS_AMD else _COPY) * dtype.itemsize + tokens * _vendor_cost(dtype).token


def by_tiles(matrix: Matrix, dtype: torch.dtype, tokens: int) -> float:
    """Estimate the cost of the kernels in `tiled_kernels.py`, which pad the tokens to whole tiles."""
    vendor, tile, density = (
        _vendor_cost(dense_dtype(dtype)),
        tile_shape(tokens, dtype).tokens,
        _effective_density(matrix),
    )
    return _LIST_ENTRY + density * (
        _LIST_KEPT + math.ceil(tokens / tile) * tile * vendor.token / vendor.break_even
    )


def by_few_tokens(matrix: Matrix, dtype: torch.dtype, tokens: int) -> float:
    """Estimate the cost of the kernels in `few_token_kernels.py`. It is infinite where they cannot run."""
    if not matrix.positions.is_bitmask or dtype is torch.float64:
        return math.inf
    padding = math.ceil(matrix.columns / WORD) * WORD / matrix.columns
    group = few_tokens.group_size(matrix.values.dtype, dtype, tokens, transposed=False)
    return _GROUP[PATH] * math.ceil(tokens / group) * padding


def tiles_beat_convolution(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Return whether a tiled product is faster than the vendor's convolution."""
    return _effective_density(matrix) <= min(
        _CONVOLUTION_BREAK_EVEN, _vendor_cost(dense_dtype(dtype)).break_even
    )
