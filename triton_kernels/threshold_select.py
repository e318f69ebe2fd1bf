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
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    room: tl.int64,
) -> None:
    """Count a tile's chosen entries on the counter, and copy out those whose slots lie below `room`."""
    ones = chosen.to(tl.int32)
    count = tl.sum(ones)
    if count > 0:
        slots = tl.atomic_add(counter_ptr, count.to(tl.int64), sem="relaxed") + tl.cumsum(ones) - 1
        fits = chosen & (slots < room)
        tl.store(values_ptr + slots, total, mask=fits)
        tl.store(indices_ptr + slots, where, mask=fits)


@triton.jit(do_not_specialize=["boundary", "tie_slots"])
def _select_kernel(
    gradient_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    length: tl.int64,
    boundary: tl.int64,
    tie_slots: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """`residual = residual * keep + gradient * gain`, and a copy of what reaches the threshold.

    `gradient` and `residual` have the shape (length,), and `factors` is (keep, gain, threshold). A term that
    would make the sum inf or NaN is left out. `values` and `indices` have the shape (boundary + tie_slots,):
    entries above the threshold go before `boundary`, and those equal to it after. `counts` gains the numbers
    of both kinds, and of the sums that were not finite.
    """
    keep_ptr, gain_ptr, threshold_ptr = factors_ptr, factors_ptr + 1, factors_ptr + 2
    above_ptr, tied_ptr, nonfinite_ptr = counts_ptr, counts_ptr + 1, counts_ptr + 2
    first = tl.program_id(0).to(tl.int64) * TILE
    where = first + tl.arange(0, TILE)
    # A bucket's length has no known alignment, so a mask would force scalar accesses.
    whole = first + TILE <= length
    if whole:
        old, new = tl.load(residual_ptr + where), tl.load(gradient_ptr + where)
    else:
        old = tl.load(residual_ptr + where, mask=where < length, other=0)
        new = tl.load(gradient_ptr + where, mask=where < length, other=0)
    old *= tl.load(keep_ptr)
    total = old + new.to(old.dtype) * tl.load(gain_ptr)
    finite = tl.abs(total) < float("inf")
    total = tl.where(finite, total, old)
    if whole:
        tl.store(residual_ptr + where, total)
    else:
        tl.store(residual_ptr + where, total, mask=where < length)

    size, threshold = tl.abs(total), tl.load(threshold_ptr)
    _claim(size > threshold, total, where, values_ptr, indices_ptr, above_ptr, boundary)
    tied = (size == threshold) & (size > 0)
    _claim(tied, total, where, values_ptr + boundary, indices_ptr + boundary, tied_ptr, tie_slots)
    nonfinite = tl.sum(tl.where(finite | (where >= length), 0, 1))
    if nonfinite > 0:
        tl.atomic_add(nonfinite_ptr, nonfinite.to(tl.int64), sem="relaxed")


def threshold_select(
    gradient: torch.Tensor,
    residual: torch.Tensor,
    factors: torch.Tensor,
    *,
    values: torch.Tensor,
    indices: torch.Tensor,
    counts: torch.Tensor,
    tie_slots: int,
) -> None:
    """Add the gradient to the residual, and copy out what reaches the threshold. `counts` starts at zero."""
    length, boundary = len(residual), len(values) - tie_slots
    _select_kernel[(triton.cdiv(length, TILE),)](
        gradient_ptr=gradient,
        residual_ptr=residual,
        factors_ptr=factors,
        values_ptr=values,
        indices_ptr=indices,
        counts_ptr=counts,
        length=length,
        boundary=boundary,
        tie_slots=tie_slots,
        TILE=TILE,
    )
