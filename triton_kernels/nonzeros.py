"""Marking the nonzeros of a dense integer vector in a bitmask, and counting them, for pipeline messages.

Each program handles one block of entries. The gather and scatter of `bitmask.py` then move the nonzeros.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _mark_kernel(
    dense_ptr: tl.tensor, bitmask_ptr: tl.tensor, length: tl.int64, nbytes: tl.int64, BLOCK: tl.constexpr
) -> None:
    """`bit i of the bitmask = dense[i] != 0`, lowest bit first, and the bits past the end are zero.

    `dense` has the shape (length,), and `bitmask` is uint8 of the shape (nbytes,).
    """
    places = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    bit = tl.arange(0, 8)[None, :]
    where = places[:, None] * 8 + bit
    flags = (tl.load(dense_ptr + where, mask=where < length, other=0) != 0).to(tl.int32)
    tl.store(bitmask_ptr + places, tl.sum(flags << bit, 1).to(tl.uint8), mask=places < nbytes)


@triton.jit
def _count_kernel(
    bitmask_ptr: tl.tensor, counts_ptr: tl.tensor, nbytes: tl.int64, BLOCK: tl.constexpr
) -> None:
    """`counts[b] = the number of set bits in block b of the bitmask`.

    `bitmask` is uint8 of the shape (nbytes,), and `counts` has an int64 for each BLOCK bits.
    """
    block = tl.program_id(0).to(tl.int64)
    places = block * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    marks = tl.load(bitmask_ptr + places, mask=places < nbytes, other=0).to(tl.int32)
    tl.store(counts_ptr + block, tl.sum(marks[:, None] >> tl.arange(0, 8)[None, :] & 1).to(tl.int64))


def mark(dense: torch.Tensor, bitmask: torch.Tensor, *, block: int) -> None:
    """Set a bit of `bitmask` for each nonzero of `dense`, and clear the others."""
    _mark_kernel[(triton.cdiv(len(dense), block),)](
        dense_ptr=dense, bitmask_ptr=bitmask, length=len(dense), nbytes=len(bitmask), BLOCK=block
    )


def count(bitmask: torch.Tensor, counts: torch.Tensor, *, block: int) -> None:
    """Write the number of set bits in each block of `block` bits into `counts`."""
    _count_kernel[(len(counts),)](bitmask_ptr=bitmask, counts_ptr=counts, nbytes=len(bitmask), BLOCK=block)
