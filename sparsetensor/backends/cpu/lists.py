"""Decoding a chunk of a matrix into lists of kept weights, which the tiled products read.

A line is one output feature: a row of the matrix, or a column for the transposed product. A chunk is a range
of lines. The source's features are split into panels, and each line has one list per panel. The list holds
the line's kept weights in that panel, each with the index of the feature that it multiplies. Lists are padded
with zero weights to a multiple of LIST_STEP. They are stored panel by panel, in the order in which a tile
reads them.

The lists are rebuilt in every call, because keeping them would take more memory than the weight itself.
"""

from typing import NamedTuple

import numpy as np

from .compiling import helper
from .floats import converted, rounded
from .memory import pointer, prefetch, shift
from .numba_types import Pointer, Scalar
from .spans import Mask, list_span
from .vectors import eight_of, load, store

LIST_STEP = 4
NO_SLOT = -1


class Lists(NamedTuple):
    """The lists of one chunk. List n is entries `bounds[n]` to `bounds[n + 1]` of the other four arrays."""

    bounds: Pointer
    # The source feature that the weight multiplies, counted from the panel's first.
    picks: Pointer
    # The weights are in the precision of the sums, or in bfloat16 for the CPU's dot product.
    weights: Pointer
    # For the weight's gradient: each entry's sum, and the slot that the sum belongs in.
    sums: Pointer
    slots: Pointer


class Weights(NamedTuple):
    """The matrix to decode. `like_operands` is a null pointer of the type to round its values to."""

    mask: Mask
    values: Pointer
    like_operands: Pointer
    start: int
    rows: int
    columns: int


class Sorting(NamedTuple):
    """Memory for sorting a panel by column: its entries' columns, each row's end, and each list's end."""

    columns: Pointer
    row_ends: Pointer
    places: Pointer


@helper
def _pad(lists: Lists, end: int) -> int:
    """Pad the list that ends here with zero weights, and return its new end."""
    for entry in range(end, end + LIST_STEP - 1):
        lists.picks[entry], lists.weights[entry], lists.slots[entry] = 0, 0, NO_SLOT
    return (end + LIST_STEP - 1) & -LIST_STEP


@helper
def _weight(matrix: Weights, slot: int, lists: Lists) -> Scalar:
    """Return the value in a slot, rounded and converted as the lists hold it."""
    return rounded(converted(matrix.values[slot], lists.weights), matrix.values, matrix.like_operands)


@helper
def list_row(
    matrix: Weights, low: int, high: int, slot: int, lists: Lists, begin: int, with_grad: bool
) -> tuple[int, int]:
    """Decode a span of a row into the lists, beginning at entry `begin`.

    Returns the number of kept weights, and the end of the padded list.
    """
    count, like = list_span(matrix.mask, low, high, slot, shift(lists.picks, begin)), eight_of(lists.weights)
    if slot + count + 8 <= matrix.mask.nnz:
        for entry in range(0, count, 8):
            weights = rounded(load(like, matrix.values, slot + entry), matrix.values, matrix.like_operands)
            store(weights, lists.weights, begin + entry)
    else:
        for entry in range(count):
            lists.weights[begin + entry] = _weight(matrix, slot + entry, lists)
    if with_grad:
        for entry in range(count):
            lists.slots[begin + entry] = slot + entry
    return count, _pad(lists, begin + count)


@helper
def list_rows(
    matrix: Weights, first: int, count: int, panel: int, cursors: Pointer, lists: Lists, with_grad: bool
) -> int:
    """Decode `count` rows, beginning at row `first`, and return the end of the last list.

    `cursors` holds each row's first slot.
    """
    lists.bounds[0] = end = number = 0
    for left in range(0, matrix.columns, panel):
        for line in range(count):
            low = matrix.start + (first + line) * matrix.columns + left
            _prefetch_ahead(matrix, low + 8 * matrix.columns, cursors[min(line + 8, count - 1)])
            kept, end = list_row(
                matrix, low, low + min(panel, matrix.columns - left), cursors[line], lists, end, with_grad
            )
            cursors[line] += kept
            number += 1
            lists.bounds[number] = end
    return end


@helper
def _prefetch_ahead(matrix: Weights, position: int, slot: int) -> None:
    """Prefetch the start of a later row's span, which is too far away for the CPU's own prefetcher."""
    mask = matrix.mask
    prefetch(pointer(mask.code_at, np.uint8), position >> 3 if mask.is_bitmask else slot * mask.index_bytes)
    prefetch(matrix.values, slot)
    prefetch(matrix.values, slot + 24)


@helper
def list_columns(
    matrix: Weights,
    first: int,
    count: int,
    panel: int,
    cursors: Pointer,
    lists: Lists,
    sorting: Sorting,
    with_grad: bool,
) -> int:
    """Decode `count` columns, beginning at column `first`, and return the end of the last list.

    Each panel of rows is ordered by column with a counting sort. `cursors` holds each row's first slot in
    these columns, and is advanced past them.
    """
    columns, row_ends, places = sorting
    lists.bounds[0] = end = number = 0
    for top in range(0, matrix.rows, panel):
        rows, seen = min(panel, matrix.rows - top), 0
        for row in range(rows):
            low = matrix.start + (top + row) * matrix.columns + first
            _prefetch_ahead(matrix, low + 8 * matrix.columns, cursors[min(top + row + 8, matrix.rows - 1)])
            seen += list_span(matrix.mask, low, low + count, cursors[top + row], shift(columns, seen))
            row_ends[row] = seen
        for line in range(count):
            places[line] = 0
        for entry in range(seen):
            places[columns[entry]] += 1
        for line in range(count):
            places[line], end = end, _pad(lists, end + places[line])
            number += 1
            lists.bounds[number] = end
        seen = 0
        for row in range(rows):
            slot = cursors[top + row]
            for entry in range(seen, row_ends[row]):
                place = places[columns[entry]]
                places[columns[entry]] = place + 1
                lists.picks[place], lists.weights[place] = row, _weight(matrix, slot, lists)
                if with_grad:
                    lists.slots[place] = slot
                slot += 1
            cursors[top + row], seen = slot, row_ends[row]
    return end


@helper
def write_sums(matrix: Weights, lists: Lists, end: int, values_grad: Pointer) -> None:
    """Move the lists' sums to their slots in the gradient, which has the type of the values."""
    for entry in range(end):
        if lists.slots[entry] != NO_SLOT:
            values_grad[lists.slots[entry]] = converted(
                rounded(lists.sums[entry], values_grad, matrix.like_operands), values_grad
            )
