"""Scattering, gathering and listing a span of a buffer, for a mask in either encoding.

A span is the entries from position `low` up to `high`, and `slot` is the index of its first packed value.
Dense pointers are indexed by position in the whole buffer.
"""

from typing import NamedTuple

import numpy as np

from ..positions import BLOCK, Positions
from .bitmasks import compress, count_bits, expand, list_bits, word_at
from .compiling import helper
from .floats import converted
from .memory import pointer, prefetch, shift
from .numba_types import Pointer, Scalar
from .vectors import eight_of, full, load, store

# The prefetch distance, in entries. The CPU's own prefetcher stops at each page boundary.
_AHEAD = 1024


class Mask(NamedTuple):
    """`Positions` in the form of a kernel's arguments. Only a bitmask has block starts."""

    is_bitmask: int
    code_at: int
    block_starts_at: int
    index_bytes: int
    nnz: int


def kernel_mask(positions: Positions) -> Mask:
    """Return the addresses and sizes by which a kernel reads these positions."""
    starts_at = positions.block_starts.data_ptr() if positions.is_bitmask else 0
    code = positions.code
    return Mask(
        is_bitmask=positions.is_bitmask,
        code_at=code.data_ptr(),
        block_starts_at=starts_at,
        index_bytes=code.itemsize,
        nnz=positions.nnz,
    )


@helper
def integer_at(address: int, width: int, number: int) -> Scalar:
    """Read element `number` of an array of integers that are `width` bytes wide: 4 or 8."""
    if width == 4:
        return np.int64(pointer(address, np.int32)[number])
    return pointer(address, np.int64)[number]


@helper
def slot_between(mask: Mask, position: int, first: int, last: int) -> int:
    """Return `slot_at(mask, position)`, given that the result is between `first` and `last`."""
    if mask.is_bitmask:
        words = pointer(mask.code_at, np.int64)
        slot = integer_at(mask.block_starts_at, mask.index_bytes, position // BLOCK)
        for word in range(position // BLOCK * (BLOCK // 64), position >> 6):
            slot += count_bits(words[word])
        return slot + count_bits(words[position >> 6] << (64 - (position & 63))) if position & 63 else slot
    while first < last:
        middle = (first + last) >> 1
        if integer_at(mask.code_at, mask.index_bytes, middle) < position:
            first = middle + 1
        else:
            last = middle
    return first


@helper
def slot_at(mask: Mask, position: int) -> int:
    """Return how many kept entries precede a position."""
    return slot_between(mask, position, np.int64(0), mask.nnz)


@helper
def scatter_span(
    mask: Mask, low: int, high: int, slot: int, values: Pointer, out: Pointer, background: Scalar
) -> int:
    """Write the span into `out`, and return the next slot.

    Pruned entries become the background, which has the values' type.
    """
    if not mask.is_bitmask:
        filler = converted(background, out)
        for position in range(low, high):
            out[position] = filler
        while slot < mask.nnz and integer_at(mask.code_at, mask.index_bytes, slot) < high:
            out[integer_at(mask.code_at, mask.index_bytes, slot)] = converted(values[slot], out)
            slot += 1
        return slot
    bitmask, position = pointer(mask.code_at, np.uint8), low
    others = full(eight_of(values), background)
    while position < high:
        room = min(high - position, mask.nnz - slot)  # A step may read a value for each of its entries.
        if position & 7 == 0 and room >= 8:
            for _ in range(room // 8):
                prefetch(values, slot + _AHEAD)
                prefetch(out, position + _AHEAD)
                marks = bitmask[position >> 3]
                store(expand(shift(values, slot), marks, others), out, position)
                position, slot = position + 8, slot + count_bits(marks)
            continue
        if bitmask[position >> 3] >> (position & 7) & 1:
            out[position] = converted(values[slot], out)
            slot += 1
        else:
            out[position] = converted(background, out)
        position += 1
    return slot


@helper
def gather_span(
    mask: Mask, low: int, high: int, slot: int, end: int, dense: Pointer, values: Pointer
) -> None:
    """Write the span's kept entries into the slots from `slot` to `end`."""
    if not mask.is_bitmask:
        for kept in range(slot, end):
            values[kept] = converted(dense[integer_at(mask.code_at, mask.index_bytes, kept)], values)
        return
    bitmask, position = pointer(mask.code_at, np.uint8), low
    while slot < end:
        room = min(high - position, end - slot)  # A step may write a value for each of its entries.
        if position & 7 == 0 and room >= 8:
            for _ in range(room // 8):
                prefetch(dense, position + _AHEAD)
                prefetch(values, slot + _AHEAD)
                marks = bitmask[position >> 3]
                compress(load(eight_of(values), dense, position), marks, shift(values, slot))
                position, slot = position + 8, slot + count_bits(marks)
            continue
        if bitmask[position >> 3] >> (position & 7) & 1:
            values[slot] = converted(dense[position], values)
            slot += 1
        position += 1


# The longest span that `list_span` accepts, and how many junk entries it may write after the real ones.
LONGEST_LIST, LIST_SLACK = 4096, 32


@helper
def bits_in(bitmask: Pointer, low: int, high: int) -> int:
    """Return the first 64 bits of a span that is not empty, with zeros past its end."""
    word = word_at(bitmask, low)
    return word if high - low >= 64 else word & ((1 << (high - low)) - 1)


@helper
def list_span(mask: Mask, low: int, high: int, slot: int, out: Pointer) -> int:
    """Write the span's kept positions, relative to `low`, as 16-bit integers, and return their number."""
    count: Scalar = np.int64(0)
    if mask.is_bitmask:
        for first in range(low, high, 64):
            word = bits_in(pointer(mask.code_at, np.uint8), first, high)
            list_bits(word, first - low, shift(out, count))
            count += count_bits(word)
        return count
    while slot + count < mask.nnz and integer_at(mask.code_at, mask.index_bytes, slot + count) < high:
        out[count] = integer_at(mask.code_at, mask.index_bytes, slot + count) - low
        count += 1
    return count
