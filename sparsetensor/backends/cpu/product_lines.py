"""The inner loops of the sparse products.

A line is one output feature's kept weights: a row of the matrix, or a column of it for the transposed
product. Each weight picks a vector from a tile of the source.
"""

from typing import Any

from .launch import helper
from .memory import Pointer, prefetch, scratch, shift
from .tiles import announce, exchange
from .vectors import (
    REGISTER_BYTES,
    Vector,
    add,
    add_scaled,
    add_sums,
    full,
    lanes,
    load,
    partial_dot,
    store,
    width,
)

# To Numba: (starts, step, indices, origin, pitch, values, sampled). Line `n` has the slots from
# `starts[n * step]` to the next entry's, and slot `s` of it picks source feature
# `indices[s] - origin - n * pitch`.
Lines = Any
# To Numba: (out, partner, bias, wanted), the first two being operands. `wanted` is a sum of these:
Outputs = Any
PRODUCT, SAMPLE, BIAS = 1, 2, 4

# Room for a register's count of lines, each a wide vector.
_BLOCK = 4 * (REGISTER_BYTES // 4) ** 2


@helper
def _product(total: Vector, zero: Vector, source: Pointer, lines: Lines, slot: int, end: int) -> Vector:
    indices, values, size, other = lines[2], lines[5], width(zero), zero
    while slot + 1 < end:  # Two sums, so that one need not wait for the other.
        total = add_scaled(total, values[slot], load(zero, source, indices[slot] * size))
        other = add_scaled(other, values[slot + 1], load(zero, source, indices[slot + 1] * size))
        slot += 2
    if slot < end:
        total = add_scaled(total, values[slot], load(zero, source, indices[slot] * size))
    return add(total, other)


@helper
def product_and_sample(
    total: Vector, partner: Vector, source: Pointer, lines: Lines, slot: int, end: int
) -> Vector:
    """Backward's two products read the same vectors, and reading them is what takes the time."""
    indices, values, sampled, size = lines[2], lines[5], lines[6], width(total)
    while slot + 3 < end:  # Four dot products share the shuffles that add up their lanes.
        picked = load(total, source, indices[slot] * size)
        total, a = add_scaled(total, values[slot], picked), partial_dot(picked, partner)
        picked = load(total, source, indices[slot + 1] * size)
        total, b = add_scaled(total, values[slot + 1], picked), partial_dot(picked, partner)
        picked = load(total, source, indices[slot + 2] * size)
        total, c = add_scaled(total, values[slot + 2], picked), partial_dot(picked, partner)
        picked = load(total, source, indices[slot + 3] * size)
        total, d = add_scaled(total, values[slot + 3], picked), partial_dot(picked, partner)
        add_sums(sampled, slot, (a, b, c, d))
        slot += 4
    for rest in range(slot, end):
        picked = load(total, source, indices[rest] * size)
        total = add_scaled(total, values[rest], picked)
        add_sums(sampled, rest, (partial_dot(picked, partner),))
    return total


@helper
def _announce_line(lines: Lines, line: int) -> None:
    starts, step, indices, _, _, values, _ = lines
    for slot in range(starts[line * step], starts[line * step + 1], 16):
        prefetch(indices, slot)
        prefetch(values, slot)


@helper
def run_lines(
    zero: Vector,
    tiles: Pointer,
    features: int,
    lines: Lines,
    first: int,
    last: int,
    outputs: Outputs,
    fresh: bool,
) -> None:
    """Lines `first` to `last`, for every tile. Unless `fresh`, they add to what `out` holds."""
    starts, step, _, origin, pitch, _, _ = lines
    out, partner, bias, wanted = outputs
    totals, partners, size = scratch(tiles, _BLOCK), scratch(tiles, _BLOCK), width(zero)
    for tile in range((out[1] + size - 1) // size):
        for block in range(first, last, lanes(tiles)):
            count = min(lanes(tiles), last - block)
            if wanted & SAMPLE:
                exchange(zero, partner, tile, block, count, partners, True)
            if wanted & PRODUCT and not fresh:
                exchange(zero, out, tile, block, count, totals, True)
            for line in range(block, block + count):
                if wanted & PRODUCT:
                    announce(zero, out, tile, block + lanes(tiles), line - block)
                if wanted & SAMPLE:
                    announce(zero, partner, tile, block + lanes(tiles), line - block)
                if step > 1 and line + 2 < last:  # A panel takes only a piece of each row's weights.
                    _announce_line(lines, line + 2)
                place = (line - block) * size
                total = zero
                if wanted & PRODUCT and not fresh:
                    total = load(zero, totals, place)
                elif wanted & BIAS:
                    total = full(zero, bias[line])
                source = shift(tiles, (tile * features - origin - line * pitch) * size)
                slot, end = starts[line * step], starts[line * step + 1]
                if wanted & SAMPLE:
                    total = product_and_sample(total, load(zero, partners, place), source, lines, slot, end)
                else:
                    total = _product(total, zero, source, lines, slot, end)
                store(total, totals, place)
            if wanted & PRODUCT:
                exchange(zero, out, tile, block, count, totals, False)
