"""A chunk of a matrix as lists, which the tiled products read. They last for one call.

A line is one output feature: a row of the matrix, or a column of it for the transposed product. The source's
features are cut into panels, and each line has a list for each panel: its kept weights there, each with the
feature that it picks. Lists are padded with zero weights to a multiple of LIST_STEP. They lie panel by panel,
in the order in which a tile reads them.
"""

from typing import NamedTuple

import numpy as np

from .floats import converted, rounded
from .launch import helper, inlined_helper
from .memory import pointer, prefetch, shift
from .numba_types import Pointer, Scalar
from .spans import Mask, list_span
from .vectors import eight_of, load, store

LIST_STEP = 4
NO_SLOT = -1


class Lists(NamedTuple):
    """List n has the entries from `bounds[n]` to `bounds[n + 1]` of the other four."""

    bounds: Pointer
    # The source feature that the weight multiplies, counted from the panel's first.
    picks: Pointer
    # The weights are in the precision of the sums, or in bfloat16 for the CPU's dot product.
    weights: Pointer
    # For the gradient of the weights: its sums, and the slots that they belong in.
    sums: Pointer
    slots: Pointer


class Weights(NamedTuple):
    """The matrix that is listed. `like_operands` is a null pointer of the type to round its values to."""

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


@inlined_helper
def list_row(
    matrix: Weights, low: int, high: int, slot: int, lists: Lists, begin: int, with_grad: bool
) -> tuple[int, int]:
    """List a span of a row from entry `begin` on. Returns its count of weights, and the padded list's end."""
    count, like = list_span(matrix.mask, low, high, slot, shift(lists.picks, begin)), eight_of(lists.weights)
    if slot + count + 8 <= matrix.mask.nnz:
        for entry in range(0, count, 8):
            weights = rounded(load(like, matrix.values, slot + entry), matrix.values, matrix.like_operands)
            store(weights, lists.weights, begin + entry)
    else:
        for entry in range(count):
            lists.weights[begin + entry] = _weight(matrix, slot + entry, lists)
    if with_grad:
        for entry in range(0, count, 8):
            for lane in range(8):
                lists.slots[begin + entry + lane] = slot + entry + lane
    return count, _pad(lists, begin + count)


@helper
def list_rows(
    matrix: Weights, first: int, count: int, panel: int, cursors: Pointer, lists: Lists, with_grad: bool
) -> int:
    """List `count` rows from the `first`. `cursors` has each one's first slot. Returns the lists' end."""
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
    """Prefetch a piece of a later row, which is too far away for the CPU's own prefetching."""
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
    """List `count` columns from the `first`, by a counting sort of each panel of rows. `cursors` has each
    row's first slot in these columns, and moves on past them. Returns the last list's end."""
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
