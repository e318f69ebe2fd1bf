"""The cost model that chooses among the dense route, the tiled kernels and the kernels for a few tokens.

The estimates depend only on the shape, the density, the dtype and the CPU's features, never on a timing. So
every run makes the same choice, as do all ranks on equal hardware. Costs are per entry of the matrix. The
unit is the time that a dense float32 product with AVX2 spends on one entry for one token.
benchmarks/FIGURES.md has the measurements.
"""

import math
from typing import NamedTuple

import torch

from ..interface import Matrix
from . import features, few_tokens
from .features import PATH, VectorPath
from .few_token_kernels import WORD
from .tiles import tile_shape
from .vendor import dense_dtype


class _VendorCost(NamedTuple):
    """The cost, in one dtype, of the vendor's product: the dense kernel that stock torch ships."""

    # The cost per token.
    token: float
    # The density at which a tiled product of many tokens costs the same as the vendor's product.
    break_even: float


# The cost in `few_tokens` of a single token, and of one group of several.
_FEW_TOKEN_COSTS = {
    VectorPath.VBMI2: (4.5, 4.5),
    VectorPath.AVX512: (4.5, 4.5),
    VectorPath.AVX2: (3.3, 8),
    VectorPath.NEON: (10, 10),
    VectorPath.PORTABLE: (150, 150),
}
# How much longer the Python code of a tiled product takes than that of `few_tokens`, for the whole matrix.
_TILED_CALL = 3e6
# The cost per byte of making the dense route's copy, plus the vendor's repacking of that copy.
_COPY_ON_AMD, _COPY = 12, 18
# The cost of decoding the matrix into lists of kept weights (`lists.py`): per entry of a bitmask, and
# per kept entry.
_LIST_ENTRY, _LIST_KEPT = 8, 60
# The cost of transposing one input or output feature, as an equivalent number of kept weights.
_TRANSPOSE_ON_AMD, _TRANSPOSE = 4, 6
# oneDNN's convolutions are harder to beat than its matrix products.
_CONVOLUTION_BREAK_EVEN = 0.25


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
    """Return the matrix's density, raised to account for the cost of transposing the operands."""
    transpose = _TRANSPOSE_ON_AMD if features.IS_AMD else _TRANSPOSE
    return (
        matrix.positions.nnz / matrix.positions.numel + transpose / matrix.rows + transpose / matrix.columns
    )


def by_dense_copy(dtype: torch.dtype, tokens: int) -> float:
    """Estimate the cost of the dense route: a scatter, and then the vendor's product."""
    dtype = dense_dtype(dtype)
    return (_COPY_ON_AMD if features.IS_AMD else _COPY) * dtype.itemsize + tokens * _vendor_cost(dtype).token


def by_tiles(matrix: Matrix, dtype: torch.dtype, tokens: int) -> float:
    """Estimate the cost of the kernels in `tiled_kernels.py`, which pad the tokens to whole tiles."""
    vendor = _vendor_cost(dense_dtype(dtype))
    tile = tile_shape(tokens, dtype).tokens
    density = _effective_density(matrix)
    return _LIST_ENTRY * matrix.positions.is_bitmask + density * (
        _LIST_KEPT + math.ceil(tokens / tile) * tile * vendor.token / vendor.break_even
    )


def by_few_tokens(matrix: Matrix, dtype: torch.dtype, tokens: int) -> float:
    """Estimate the cost of the kernels in `few_token_kernels.py`. It is infinite where they are not used."""
    # For several tokens, the tiled kernels read indices at least as quickly.
    if dtype is torch.float64 or not (matrix.positions.is_bitmask or tokens == 1):
        return math.inf
    padding = math.ceil(matrix.columns / WORD) * WORD / matrix.columns
    group = few_tokens.group_size(matrix.values.dtype, dtype, tokens, transposed=False)
    single, several = _FEW_TOKEN_COSTS[PATH]
    return (single if tokens == 1 else several * math.ceil(tokens / group)) * padding


def few_tokens_beat_tiles(matrix: Matrix, dtype: torch.dtype, tokens: int) -> bool:
    """Return whether the kernels for a few tokens are faster than the tiled ones.

    Their work follows the matrix's size, and that of the tiled kernels follows its kept entries. So a large
    and very sparse matrix takes the tiled kernels even for one token.
    """
    call = _TILED_CALL / (matrix.rows * matrix.columns)
    return by_few_tokens(matrix, dtype, tokens) <= by_tiles(matrix, dtype, tokens) + call


def tiles_beat_convolution(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Return whether a tiled product is faster than the vendor's convolution."""
    return _effective_density(matrix) <= min(
        _CONVOLUTION_BREAK_EVEN, _vendor_cost(dense_dtype(dtype)).break_even
    )
