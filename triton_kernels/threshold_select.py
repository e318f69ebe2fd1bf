"""Error feedback and threshold selection in one pass. Programs claim slots with one atomic add a tile."""

import torch
import triton
import triton.language as tl

TILE = 1024


@triton.jit
def _claim(
    chosen: tl.tensor,
    total: tl.tensor,
    where: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    counter: tl.tensor,
    room: tl.int64,
) -> None:
    ones = chosen.to(tl.int32)
    count = tl.sum(ones)
    if count > 0:
        slots = tl.atomic_add(counter, count.to(tl.int64), sem="relaxed") + tl.cumsum(ones) - 1
        fits = chosen & (slots < room)
        tl.store(values + slots, total, mask=fits)
        tl.store(indices + slots, where, mask=fits)


@triton.jit(do_not_specialize=["boundary", "tie_slots"])
def _select_kernel(
    gradient: tl.tensor,
    residual: tl.tensor,
    factors: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    length: tl.int64,
    boundary: tl.int64,
    tie_slots: tl.int64,
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE
    where = first + tl.arange(0, TILE)
    # A bucket's length has no known alignment, so a mask would force scalar accesses.
    whole = first + TILE <= length
    if whole:
        old, new = tl.load(residual + where), tl.load(gradient + where)
    else:
        old = tl.load(residual + where, mask=where < length, other=0)
        new = tl.load(gradient + where, mask=where < length, other=0)
    old *= tl.load(factors)
    total = old + new.to(old.dtype) * tl.load(factors + 1)
    finite = tl.abs(total) < float("inf")
    total = tl.where(finite, total, old)
    if whole:
        tl.store(residual + where, total)
    else:
        tl.store(residual + where, total, mask=where < length)

    size, threshold = tl.abs(total), tl.load(factors + 2)
    _claim(size > threshold, total, where, values, indices, counts, boundary)
    tied = (size == threshold) & (size > 0)
    _claim(tied, total, where, values + boundary, indices + boundary, counts + 1, tie_slots)
    flawed = tl.sum(tl.where(finite | (where >= length), 0, 1))
    if flawed > 0:
        tl.atomic_add(counts + 2, flawed.to(tl.int64), sem="relaxed")


def threshold_select(
    gradient: torch.Tensor,
    residual: torch.Tensor,
    factors: torch.Tensor,
    values: torch.Tensor,
    indices: torch.Tensor,
    counts: torch.Tensor,
    tie_slots: int,
) -> None:
    """Add the gradient to the residual, and copy out what reaches the threshold. `counts` starts at zero."""
    length, boundary = len(residual), len(values) - tie_slots
    _select_kernel[(triton.cdiv(length, TILE),)](
        gradient, residual, factors, values, indices, counts, length, boundary, tie_slots, TILE
    )
