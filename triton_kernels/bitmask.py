"""Scatter and gather for a mask that is stored as a bitmask. Each program handles one block of entries.

The bitmask has a bit for each entry, lowest bit first, and is padded with zeros to a multiple of 32.
`block_starts[b]` is the number of bits that are set before block b. So entry i of a block has its value in
slot `block_starts[b] + (the bits that are set in the block before i)`. The kernels get that second term from
the popcounts of the block's 32-bit words and their prefix sum.
"""

import torch
import triton
import triton.language as tl

from .floats import converted
from .instructions import count_bits
from .launch import Launch
from .tiles import as_matrix, expand_pairs


@triton.jit
def block_slots(
    words_ptr: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each entry's index in a block, its slot, and whether it is kept.

    `words_ptr` points to the block's bitmask, as int32. Only the first `length` entries exist. Indices and
    slots are relative to the start of the block. All three results have the shape (BLOCK / 32, 32).
    """
    numbers = tl.arange(0, BLOCK // 32)
    marks = tl.load(words_ptr + numbers, mask=numbers * 32 < length, other=0).to(tl.uint32, bitcast=True)
    counts = count_bits(marks)
    bit = tl.arange(0, 32)[None, :]
    flag = tl.full((1, 32), 1, tl.uint32) << bit.to(tl.uint32)
    slots = (tl.cumsum(counts) - counts)[:, None] + count_bits(marks[:, None] & (flag - 1))
    return numbers[:, None] * 32 + bit, slots, (marks[:, None] & flag) != 0


@triton.jit(do_not_specialize=["nnz"])
def _scatter_kernel(
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    nnz: tl.int64,
    first_block: tl.int64,
    start: tl.int64,
    length: tl.int64,
    HAS_BACKGROUND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out[p - start] = values[slot of p] if bit p is set else background`, for `length` entries.

    `out` has the shape (length,). With HAS_BACKGROUND, `values` has the shape (nnz + 1,) and ends in the
    background. Otherwise the background is zero and `nnz` is not read. Program n handles block
    `first_block + n`.
    """
    block = tl.program_id(0).to(tl.int64) + first_block
    offset = block * BLOCK - start
    words_ptr = bitmask_ptr.to(tl.pointer_type(tl.uint32)) + block * (BLOCK // 32)
    numbers = tl.arange(0, BLOCK // 32)[None, :]
    words = tl.load(words_ptr + numbers, mask=numbers * 32 < length - offset, other=0)
    bits = count_bits(words)
    first_ptr = values_ptr + tl.load(block_starts_ptr + block) + (tl.cumsum(bits, 1) - bits)
    even, odd = expand_pairs(first_ptr, words, tl.load(values_ptr + nnz) if HAS_BACKGROUND else 0)
    contents, where = as_matrix(even, odd).reshape(BLOCK), offset + tl.arange(0, BLOCK)
    tl.store(out_ptr + where, converted(contents, out_ptr), mask=(where >= 0) & (where < length))


@triton.jit(do_not_specialize=["nnz"])
def _gather_kernel(
    dense_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    nnz: tl.int64,
    length: tl.int64,
    HAS_BACKGROUND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out[slot of p] = dense[p]` for each set bit p and, with HAS_BACKGROUND, `out[nnz] = 0`.

    `dense` has the shape (length,). `out` has a slot for each set bit, and one more with HAS_BACKGROUND.
    Program n handles block n.
    """
    block = tl.program_id(0).to(tl.int64)
    words_ptr = bitmask_ptr.to(tl.pointer_type(tl.int32)) + block * (BLOCK // 32)
    entries, slots, kept = block_slots(words_ptr, length - block * BLOCK, BLOCK)
    where = block * BLOCK + entries
    # Reading the pruned entries too lets a thread load 16 bytes at once.
    contents = tl.load(dense_ptr + where, mask=where < length)
    tl.store(out_ptr + tl.load(block_starts_ptr + block) + slots, converted(contents, out_ptr), mask=kept)
    if HAS_BACKGROUND:
        tl.store(out_ptr + nnz, 0, mask=block == 0)


def prepare_scatter(
    bitmask: torch.Tensor,
    block_starts: torch.Tensor,
    *,
    nnz: int,
    start: int,
    length: int,
    block: int,
    background: bool = True,
) -> Launch:
    """Return the launch `(values, out)` that writes `length` entries of the dense buffer, from `start` on.

    Pruned entries become `values[nnz]` if `background` is set, and zero otherwise.
    """
    first_block = start // block
    return Launch(
        _scatter_kernel,
        (triton.cdiv(start + length, block) - first_block,),
        bitmask_ptr=bitmask,
        block_starts_ptr=block_starts,
        nnz=nnz,
        first_block=first_block,
        start=start,
        length=length,
        HAS_BACKGROUND=background,
        BLOCK=block,
    )


def prepare_gather(
    bitmask: torch.Tensor,
    block_starts: torch.Tensor,
    *,
    nnz: int,
    length: int,
    block: int,
    background: bool = True,
) -> Launch:
    """Return the launch `(dense, out)` that writes the kept entries and then, with `background`, one zero."""
    return Launch(
        _gather_kernel,
        (triton.cdiv(length, block),),
        bitmask_ptr=bitmask,
        block_starts_ptr=block_starts,
        nnz=nnz,
        length=length,
        HAS_BACKGROUND=background,
        BLOCK=block,
    )
