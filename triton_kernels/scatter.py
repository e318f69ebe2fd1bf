"""Copying packed values into a dense buffer, by their indices.

Each program fills one block with the background, passes a barrier, and then places the block's values, so a
scatter needs only one launch.
"""

import torch
import triton
import triton.language as tl

from .floats import converted
from .launch import Launch

# Values placed per round. A mask is stored as indices only if it keeps at most about 130 of a block's 4096
# entries on average, so one round is usually enough.
TILE = 256


@triton.jit(do_not_specialize=["nnz"])
def _scatter_kernel(
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    nnz: tl.int64,
    first_block: tl.int64,
    start: tl.int64,
    length: tl.int64,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`out[:] = values[nnz]`, and then `out[indices[n] - start] = values[n]` wherever that is within `out`.

    `values` has the shape (nnz + 1,), `indices` (nnz,) and `out` (length,). `block_starts` has the first slot
    of each block, followed by nnz. Program n handles block `first_block + n`.
    """
    # A program owns one block of the output, so the only ordering needed is among its own threads.
    block = tl.program_id(0).to(tl.int64) + first_block
    where = block * BLOCK - start + tl.arange(0, BLOCK)
    background = tl.load(values_ptr + nnz)
    tl.store(out_ptr + where, converted(background, out_ptr), mask=(where >= 0) & (where < length))
    tl.debug_barrier()

    first = tl.load(block_starts_ptr + block).to(tl.int64)
    last = tl.load(block_starts_ptr + block + 1).to(tl.int64)
    while first < last:
        slots = first + tl.arange(0, TILE)
        live = slots < last
        targets = tl.load(indices_ptr + slots, mask=live).to(tl.int64) - start
        kept = tl.load(values_ptr + slots, mask=live)
        tl.store(out_ptr + targets, converted(kept, out_ptr), mask=live & (targets >= 0) & (targets < length))
        first += TILE


def prepare_scatter(
    indices: torch.Tensor, block_starts: torch.Tensor, *, nnz: int, start: int, length: int, block: int
) -> Launch:
    """Return the launch `(values, out)` that writes `length` entries of the dense buffer, from `start` on.

    `values` holds one value per index and then the background. `block_starts[b]` is the number of
    indices below `b * block`.
    """
    first_block = start // block
    return Launch(
        _scatter_kernel,
        (triton.cdiv(start + length, block) - first_block,),
        indices_ptr=indices,
        block_starts_ptr=block_starts,
        nnz=nnz,
        first_block=first_block,
        start=start,
        length=length,
        BLOCK=block,
        TILE=TILE,
    )
