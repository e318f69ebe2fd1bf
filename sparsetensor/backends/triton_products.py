"""The "triton" backend's `SparseProducts`: products of a few tokens, straight from the packed values.

This module prepares the launches of the kernels in `triton_kernels/products.py`, with the tiling that
`triton_costs.py` chooses. The kernels need a bitmask, so a mask that is stored as indices is converted to a
temporary bitmask in each call.
"""

from functools import partial

import torch
import torch.nn.functional as F
import triton

from ..triton_kernels import index_bitmask, products
from ..triton_kernels.launch import Launch
from . import triton_costs
from .interface import Matrix, PreparedProduct, ProductKind
from .positions import BLOCK

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# A product of more tokens takes the dense route, unless the sparse route is forced.
_MAX_TOKENS = 16
# Within a group of tokens, the kernels index the input with 32-bit integers.
_MAX_FEATURES = 2**26
# A product may be split into parts along its input features, and `add_parts` then adds their partial sums.
# It reads this many parts at a time, and handles this many entries per program.
_ADDED_PARTS, _ADDED_TILE = 16, 64


class FusedProduct:
    """The launches of one product, prepared for a matrix, a dtype and a number of tokens.

    Scratch memory is allocated in each call, so any stream may run the product, and a CUDA graph may capture
    it.
    """

    def __init__(self, matrix: Matrix, plan: triton_costs.FusedPlan, tokens: int) -> None:
        positions, _, start, rows, columns = matrix
        tiling = plan.tiling
        first_block, start = divmod(start, BLOCK)
        mask = {"block_starts_ptr": positions.block_starts[first_block:]}
        self.mark_indices = None
        if positions.is_bitmask:
            mask["bitmask_ptr"] = positions.bitmask[first_block * BLOCK // 8 :]
        else:
            blocks = triton.cdiv(start + rows * columns, BLOCK)
            self._bitmask_words = blocks * BLOCK // 32
            self.mark_indices = Launch(
                index_bitmask.mark_indices,
                (blocks,),
                indices_ptr=positions.code,
                block_starts_ptr=positions.block_starts,
                first_block=first_block,
                BLOCK=BLOCK,
                TILE=index_bitmask.TILE,
            )
        multiply = partial(
            Launch,
            getattr(products, tiling.kernel),
            (plan.programs, plan.parts),
            warps=tiling.warps,
            **mask,
            start=start,
            rows=rows,
            columns=columns,
            tokens=tokens,
            part_length=plan.part_length,
            ALIGNED=start % 32 == columns % 32 == 0,
            ROWS=tiling.rows,
            WORDS=tiling.words,
            TOKENS=tiling.tokens,
            BLOCK=BLOCK,
        )
        outputs = columns if tiling.transposed else rows
        add_parts = partial(
            Launch,
            products.add_parts,
            (triton.cdiv(tokens * outputs, _ADDED_TILE),),
            parts=plan.parts,
            length=tokens * outputs,
            outputs=outputs,
            PARTS=_ADDED_PARTS,
            TILE=_ADDED_TILE,
        )
        # Both dicts are keyed by whether the call has a bias.
        self.multiply = {has_bias: multiply(HAS_BIAS=has_bias) for has_bias in (False, True)}
        self.add_parts = {has_bias: add_parts(HAS_BIAS=has_bias) for has_bias in (False, True)}
        for launch in self.multiply.values():
            launch.captured = positions.captured
        self._partial_sums = 0 if plan.parts == 1 else plan.parts * tokens * outputs

    def __call__(
        self, values: torch.Tensor, source: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        has_bias, bias_or_dummy = bias is not None, out if bias is None else bias
        bitmask: tuple[torch.Tensor, ...] = ()
        if self.mark_indices is not None:
            bitmask = (out.new_empty(self._bitmask_words, dtype=torch.int32),)
            self.mark_indices(*bitmask)
        if self._partial_sums:
            parts = out.new_empty(self._partial_sums, dtype=torch.float32)
            self.multiply[False](values, source, out, parts, *bitmask)
            self.add_parts[has_bias](parts, bias_or_dummy, out)
        else:
            self.multiply[has_bias](values, source, bias_or_dummy, out, *bitmask)


def _can_multiply(matrix: Matrix, dtype: torch.dtype) -> bool:
    fits = max(matrix.rows, matrix.columns) <= _MAX_FEATURES
    return fits and dtype in _DTYPES and matrix.values.dtype in _DTYPES


def sparse_pays(
    matrix: Matrix, dtype: torch.dtype, tokens: int, kind: ProductKind, *, transposed: bool
) -> bool:
    if kind is not ProductKind.PLAIN or not 0 < tokens <= _MAX_TOKENS or not _can_multiply(matrix, dtype):
        return False
    plan = triton_costs.cheapest_plan(matrix, dtype, tokens, transposed=transposed)
    return plan.cost < triton_costs.by_dense_copy(matrix, dtype)


def prepare_product(
    matrix: Matrix, dtype: torch.dtype, tokens: int, *, transposed: bool
) -> PreparedProduct | None:
    if not _can_multiply(matrix, dtype):
        return None
    return FusedProduct(
        matrix, triton_costs.cheapest_plan(matrix, dtype, tokens, transposed=transposed), tokens
    )


def multiply(matrix: Matrix, source: torch.Tensor, **options: object) -> bool:
    """Decline, since this backend has no kernels for many tokens. The product takes the dense route."""
    return False


def dense_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def dense_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, short_lived: bool = False
) -> torch.Tensor:
    return F.linear(x, weight, bias)
