"""Packed values to a dense buffer, by their indices: fill and place in one launch."""

import torch
import triton
import triton.language as tl

from .floats import converted

# Values placed per round. Indices keep at most 130 of a block's 4096 entries on average: one round as a rule.
TILE = 256


@triton.jit(do_not_specialize=["nnz"])
def _scatter_kernel(
    values: tl.tensor,
    indices: tl.tensor,
    block_starts: tl.tensor,
    out: tl.tensor,
    nnz: tl.int64,
    first_block: tl.int64,
    start: tl.int64,
    length: tl.int64,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # A program owns one block of the output, so the only ordering needed is among its own threads.
    block = tl.program_id(0).to(tl.int64) + first_block
    where = block * BLOCK - start + tl.arange(0, BLOCK)
    background = tl.load(values + nnz)
    tl.store(out + where, converted(background, out), mask=(where >= 0) & (where < length))
    tl.debug_barrier()

    first = tl.load(block_starts + block).to(tl.int64)
    last = tl.load(block_starts + block + 1).to(tl.int64)
    while first < last:
        slots = first + tl.arange(0, TILE)
        live = slots < last
        targets = tl.load(indices + slots, mask=live).to(tl.int64) - start
        kept = tl.load(values + slots, mask=live)
        tl.store(out + targets, converted(kept, out), mask=live & (targets >= 0) & (targets < length))
        first += TILE


def scatter(
    values: torch.Tensor,
    indices: torch.Tensor,
    block_starts: torch.Tensor,
    block: int,
    out: torch.Tensor,
    start: int,
) -> None:
    """Write entries `start` to `start + len(out)` of the dense buffer into `out`.

    `values` holds one value per index and then the background. `block_starts[b]` is the number of
    indices below `b * block`.
    """
    first_block = start // block
    blocks = triton.cdiv(start + out.numel(), block) - first_block
    _scatter_kernel[(blocks,)](
        values, indices, block_starts, out, indices.numel(), first_block, start, out.numel(), block, TILE
    )
