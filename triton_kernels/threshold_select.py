"""Error feedback and threshold selection, for top-k gradient compression.

The first kernel updates the residual, marks the candidates in a bitmask, and counts them per tile. A prefix
sum of the counts gives each tile its first output slot. The second kernel reads only the marked entries, and
copies them out. So if there are too few slots, the entries with the lowest indices get them, however the
programs are scheduled.
"""

import torch
import triton
import triton.language as tl

from .instructions import count_bits

TILE = 1024


@triton.jit
def _mark(
    chosen: tl.tensor, marks_ptr: tl.tensor, tile_counts_ptr: tl.tensor, row: tl.tensor, TILE: tl.constexpr
) -> None:
    """Write a tile's chosen entries, of the shape (TILE / 32, 32), as a row of `marks`, and count them."""
    words = tl.sum(chosen.to(tl.int32) << tl.arange(0, 32)[None, :], 1)
    tl.store(marks_ptr + row * (TILE // 32) + tl.arange(0, TILE // 32), words)
    tl.store(tile_counts_ptr + row, tl.sum(count_bits(words.to(tl.uint32))))


@triton.jit
def _update_kernel(
    gradient_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    tile_counts_ptr: tl.tensor,
    length: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """`residual = residual * keep + gradient * gain`, and mark the entries that reach the threshold.

    `gradient` and `residual` have the shape (length,), and `factors` is (keep, gain, threshold). A term that
    would make the sum inf or NaN is left out. `tile_counts` has the shape (3, tiles), for three kinds of
    entry: above the threshold, equal to it, and not finite. `marks` has a bit for each entry of the first two
    kinds, in int32 of the shape (2, tiles, TILE / 32).
    """
    keep_ptr, gain_ptr, threshold_ptr = factors_ptr, factors_ptr + 1, factors_ptr + 2
    tile, tiles = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    where = tile * TILE + 32 * tl.arange(0, TILE // 32)[:, None] + tl.arange(0, 32)[None, :]
    # A bucket's length has no known alignment, so a mask would force scalar accesses.
    whole = (tile + 1) * TILE <= length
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
    _mark(size > threshold, marks_ptr, tile_counts_ptr, tile, TILE)
    _mark((size == threshold) & (size > 0), marks_ptr, tile_counts_ptr, tiles + tile, TILE)
    tl.store(tile_counts_ptr + 2 * tiles + tile, tl.sum(tl.where(finite | (where >= length), 0, 1)))


@triton.jit
def _counted_before(sums_ptr: tl.tensor, kind: tl.constexpr, tile: tl.tensor) -> tl.tensor:
    """Return how many entries of one kind are in the tiles before `tile`."""
    row = kind * tl.num_programs(0)
    before_tile = tl.load(sums_ptr + row + tile - 1, mask=row + tile > 0, other=0)
    return before_tile - tl.load(sums_ptr + row - 1, mask=row > 0, other=0)


@triton.jit(do_not_specialize=["boundary", "tie_slots"])
def _select_kernel(
    residual_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    boundary: tl.int64,
    tie_slots: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """Copy out the residual's marked entries, in the order of their indices. A lane handles one word.

    `sums` is the prefix sum of the flattened `tile_counts`. `values` and `indices` have the shape
    (boundary + tie_slots,): entries above the threshold go before `boundary`, and those equal to it after.
    `counts` gets the number of entries of each of the three kinds.
    """
    tile, tiles = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    numbers = tl.arange(0, TILE // 32)
    for kind in tl.static_range(2):
        words = tl.load(marks_ptr + (kind * tiles + tile) * (TILE // 32) + numbers).to(tl.uint32)
        marked = count_bits(words)
        slots = kind * boundary + _counted_before(sums_ptr, kind, tile) + tl.cumsum(marked) - marked
        room = boundary + kind * tie_slots
        fits = (words != 0) & (slots < room)
        while tl.max(fits.to(tl.int32)) > 0:  # Each iteration handles every word's lowest set bit.
            where = tile * TILE + 32 * numbers + count_bits(words ^ (words - 1)) - 1
            tl.store(values_ptr + slots, tl.load(residual_ptr + where, mask=fits), mask=fits)
            tl.store(indices_ptr + slots, where, mask=fits)
            words, slots = words & (words - 1), slots + 1
            fits = (words != 0) & (slots < room)
    if tile == 0:
        for kind in tl.static_range(3):
            tl.store(counts_ptr + kind, _counted_before(sums_ptr, kind, tiles))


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
    """Add the gradient to the residual, and copy out the earliest entries that reach the threshold."""
    tiles = triton.cdiv(len(residual), TILE)
    marks = counts.new_empty(2, tiles, TILE // 32, dtype=torch.int32)
    tile_counts = counts.new_empty(3 * tiles)
    _update_kernel[(tiles,)](
        gradient_ptr=gradient,
        residual_ptr=residual,
        factors_ptr=factors,
        marks_ptr=marks,
        tile_counts_ptr=tile_counts,
        length=len(residual),
        TILE=TILE,
        enable_fp_fusion=False,  # The other backends round the product before they add it.
    )
    _select_kernel[(tiles,)](
        residual_ptr=residual,
        marks_ptr=marks,
        sums_ptr=tile_counts.cumsum(0),
        values_ptr=values,
        indices_ptr=indices,
        counts_ptr=counts,
        boundary=len(values) - tie_slots,
        tie_slots=tie_slots,
        TILE=TILE,
        num_warps=1,
    )
