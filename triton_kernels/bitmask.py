"""Between packed values and a dense buffer, by a bitmask. A program serves one block of entries.

The bitmask has a bit for each entry, lowest bit first, and is padded with zeros to a multiple of 32.
`block_starts[b]` is the number of bits that are set before block b. So entry i of a block has its value in
slot `block_starts[b] + (the bits that are set in the block before i)`.
"""

import torch
import triton
import triton.language as tl

from .floats import converted


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    """The compiler knows this sequence, and emits one instruction for it."""
    words = words - ((words >> 1) & 0x55555555)
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def block_slots(
    words: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the block whose int32 words begin here, of which `length` entries exist: each entry's number, its
    slot, both counted within the block, and whether it is kept. All have the shape (BLOCK / 32, 32)."""
    numbers = tl.arange(0, BLOCK // 32)
    marks = tl.load(words + numbers, mask=numbers * 32 < length, other=0).to(tl.uint32, bitcast=True)
    counts = _count_bits(marks)
    bit = tl.arange(0, 32)[None, :]
    flag = tl.full((1, 32), 1, tl.uint32) << bit.to(tl.uint32)
    slots = (tl.cumsum(counts) - counts)[:, None] + _count_bits(marks[:, None] & (flag - 1))
    return numbers[:, None] * 32 + bit, slots, (marks[:, None] & flag) != 0


@triton.jit(do_not_specialize=["nnz"])
def _scatter_kernel(
    values: tl.tensor,
    bitmask: tl.tensor,
    block_starts: tl.tensor,
    out: tl.tensor,
    nnz: tl.int64,
    first_block: tl.int64,
    start: tl.int64,
    length: tl.int64,
    BACKGROUND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) + first_block
    offset = block * BLOCK - start
    words = bitmask.to(tl.pointer_type(tl.int32)) + block * (BLOCK // 32)
    entries, slots, kept = block_slots(words, length - offset, BLOCK)
    contents = tl.load(values + tl.load(block_starts + block) + slots, mask=kept, other=0)
    if BACKGROUND:
        contents = tl.where(kept, contents, tl.load(values + nnz))
    where = offset + entries
    tl.store(out + where, converted(contents, out), mask=(where >= 0) & (where < length))


@triton.jit(do_not_specialize=["nnz"])
def _gather_kernel(
    dense: tl.tensor,
    bitmask: tl.tensor,
    block_starts: tl.tensor,
    out: tl.tensor,
    nnz: tl.int64,
    length: tl.int64,
    BACKGROUND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    words = bitmask.to(tl.pointer_type(tl.int32)) + block * (BLOCK // 32)
    entries, slots, kept = block_slots(words, length - block * BLOCK, BLOCK)
    where = block * BLOCK + entries
    # Reading the pruned entries too lets a thread load 16 bytes at once.
    contents = tl.load(dense + where, mask=where < length)
    tl.store(out + tl.load(block_starts + block) + slots, converted(contents, out), mask=kept)
    if BACKGROUND:
        tl.store(out + nnz, 0, mask=block == 0)


def scatter(
    values: torch.Tensor,
    bitmask: torch.Tensor,
    block_starts: torch.Tensor,
    block: int,
    out: torch.Tensor,
    start: int,
    *,
    background: bool = True,
) -> None:
    """Write entries `start` to `start + len(out)` of the dense buffer into `out`.

    With `background`, the last of `values` is that of the pruned entries. Without, they are zero.
    """
    first_block = start // block
    blocks = triton.cdiv(start + out.numel(), block) - first_block
    _scatter_kernel[(blocks,)](
        values,
        bitmask,
        block_starts,
        out,
        values.numel() - 1,
        first_block,
        start,
        out.numel(),
        background,
        block,
    )


def gather(
    dense: torch.Tensor,
    bitmask: torch.Tensor,
    block_starts: torch.Tensor,
    block: int,
    out: torch.Tensor,
    *,
    background: bool = True,
) -> None:
    """Write the kept entries of `dense` into `out` and then, with `background`, one zero."""
    _gather_kernel[(triton.cdiv(dense.numel(), block),)](
        dense, bitmask, block_starts, out, out.numel() - 1, dense.numel(), background, block
    )
