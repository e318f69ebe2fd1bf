"""The bitmask of the nonzeros among dense integers, and its counts. A program serves one block of entries."""

import torch
import triton
import triton.language as tl


@triton.jit
def _mark_kernel(
    dense: tl.tensor, bitmask: tl.tensor, length: tl.int64, nbytes: tl.int64, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    bit = tl.arange(0, 8)[None, :]
    where = places[:, None] * 8 + bit
    flags = (tl.load(dense + where, mask=where < length, other=0) != 0).to(tl.int32)
    tl.store(bitmask + places, tl.sum(flags << bit, 1).to(tl.uint8), mask=places < nbytes)


@triton.jit
def _count_kernel(bitmask: tl.tensor, counts: tl.tensor, nbytes: tl.int64, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    places = block * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    marks = tl.load(bitmask + places, mask=places < nbytes, other=0).to(tl.int32)
    tl.store(counts + block, tl.sum(marks[:, None] >> tl.arange(0, 8)[None, :] & 1).to(tl.int64))


def mark(dense: torch.Tensor, bitmask: torch.Tensor, block: int) -> None:
    _mark_kernel[(triton.cdiv(len(dense), block),)](dense, bitmask, len(dense), len(bitmask), block)


def count(bitmask: torch.Tensor, counts: torch.Tensor, block: int) -> None:
    _count_kernel[(len(counts),)](bitmask, counts, len(bitmask), block)
