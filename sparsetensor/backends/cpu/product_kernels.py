"""The three ways in which a thread walks its share of a matrix. `products.py` chooses among them.

Each thread owns a range of output features, and so every output and every kept weight's gradient is summed
by one thread, in an order that does not depend on how many there are.
"""

from typing import Any

import numpy as np

from .launch import Part, helper, kernel
from .memory import Pointer, address_of, integers, pointer, prefetch, shift
from .product_lines import BIAS, PRODUCT, SAMPLE, Lines, product_and_sample, run_lines
from .tiles import exchange
from .vectors import add_scaled, full, load, store, width, zeros

# To Numba: (row starts, indices, start, columns) of a matrix.
Rows = Any


@helper
def _arguments(arguments_at: int, value: Any, index: Any, part: int) -> tuple[Any, ...]:
    """What `products.multiply` passes, in groups."""
    indices_at, starts_at, column_starts_at, shares_at, start, rows, columns, panel, room = integers(
        arguments_at, 9
    )
    values_at, tiles_at, tokens, features, length = integers(arguments_at + 8 * 9, 5)
    out_at, bias_at, partner_at, sampled_at, work_at = integers(arguments_at + 8 * 14, 5)
    matrix = pointer(starts_at, index), pointer(indices_at, index), start, columns
    weights = pointer(values_at, value), pointer(sampled_at, value)
    out = pointer(out_at, value), tokens, features, length
    partner = pointer(partner_at, value), tokens, features, length
    wanted = PRODUCT * (out_at != 0) + SAMPLE * (sampled_at != 0) + BIAS * (bias_at != 0)
    outputs = out, partner, pointer(bias_at, value), wanted
    share, work = integers(shares_at + 8 * 3 * part, 3), (work_at, room, column_starts_at)
    return matrix, weights, rows, panel, share, pointer(tiles_at, value), outputs, work


@kernel
def by_rows(value: type, index: type, registers: int) -> Part:
    """The product with the matrix itself, a panel of columns at a time."""

    def run(arguments_at: int, part: int, parts: int) -> None:
        matrix, weights, _, panel, share, tiles, outputs, _ = _arguments(arguments_at, value, index, part)
        starts, indices, start, columns = matrix
        panels, zero = (columns + panel - 1) // panel, zeros(value, registers)
        for number in range(panels):
            lines = shift(starts, number), panels, indices, start, columns, weights[0], weights[1]
            run_lines(zero, tiles, columns, lines, share[0], share[1], outputs, number == 0)

    return run


@helper
def _seek(matrix: Rows, row: int, column: int) -> int:
    """The row's first slot at or past this column. It lies near where an even spread would put it."""
    starts, indices, start, columns = matrix
    low, high, wanted = starts[row], starts[row + 1], start + row * columns + column
    slot = low + (high - low) * column // columns
    while slot > low and indices[slot - 1] >= wanted:
        slot -= 1
    while slot < high and indices[slot] < wanted:
        slot += 1
    return slot


@helper
def _slots(matrix: Rows, row: int, first: int, last: int) -> tuple[int, int, int]:
    """The row's slots in these columns, and what to take from their indices to get the column."""
    return _seek(matrix, row, first), _seek(matrix, row, last), matrix[2] + row * matrix[3]


@helper
def _sort_panel(
    matrix: Rows,
    values: Pointer,
    rows: tuple[int, int],
    share: Any,
    lines: Lines,
    cursors: Pointer,
    places: Pointer,
) -> None:
    """Fill `lines` with this share's columns of these rows, and note in `places` where each weight went."""
    indices, (first, last, _), (starts, _, picks, _, _, weights, sums) = matrix[1], share, lines
    for column in range(first, last):
        cursors[column] = starts[column]
    for place in range(starts[first], starts[last]):
        sums[place] = 0
    for row in range(rows[0], rows[1]):
        low, high, origin = _slots(matrix, row, first, last)
        for slot in range(low, high):
            place = cursors[indices[slot] - origin]
            cursors[indices[slot] - origin] = place + 1
            picks[place], weights[place], places[slot - low] = row, values[slot], place
        places = shift(places, high - low)


@helper
def _unsort_panel(
    matrix: Rows, sampled: Pointer, rows: tuple[int, int], share: Any, sums: Pointer, places: Pointer
) -> None:
    for row in range(rows[0], rows[1]):
        low, high, _ = _slots(matrix, row, share[0], share[1])
        for slot in range(low, high):
            sampled[slot] = sums[places[slot - low]]
        places = shift(places, high - low)


@kernel
def by_columns(value: type, index: type, registers: int) -> Part:
    """The transposed product: sort a panel of rows by column, and treat the columns as lines.

    The sorted copy lasts for this call, since keeping it would cost 8 bytes a kept weight. The work memory
    holds `room` each of weights, sums, picks and places, and then a cursor a column.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        matrix, weights, rows, panel, share, tiles, outputs, work = _arguments(
            arguments_at, value, index, part
        )
        (work_at, room, starts_at), (first, last, before) = work, share
        floats = pointer(work_at, value)
        whole = pointer(address_of(shift(floats, 2 * room)), index)
        places, cursors = shift(whole, room + before), shift(whole, 2 * room)
        for top in range(0, rows, panel):
            starts = shift(pointer(starts_at, index), top // panel * (matrix[3] + 1))
            offset, these = before - starts[first], (top, min(top + panel, rows))
            picks, moved, sums = shift(whole, offset), shift(floats, offset), shift(floats, room + offset)
            lines = starts, np.int64(1), picks, np.int64(0), np.int64(0), moved, sums
            _sort_panel(matrix, weights[0], these, share, lines, cursors, places)
            run_lines(zeros(value, registers), tiles, rows, lines, first, last, outputs, top == 0)
            if outputs[3] & SAMPLE:
                _unsort_panel(matrix, weights[1], these, share, sums, places)

    return run


@kernel
def by_spreading(value: type, index: type, registers: int) -> Part:
    """The transposed product for too few tokens to repay a sort: each row adds to its columns' totals.

    The work memory holds a vector a column of totals, and then of the partner.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        matrix, weights, rows, _, share, tiles, outputs, work = _arguments(arguments_at, value, index, part)
        (starts, indices, start, columns), (values, sampled), (first, last, _) = matrix, weights, share
        (out, partner, bias, wanted), zero = outputs, zeros(value, registers)
        size, totals = width(zero), pointer(work[0], value)
        partners, lines = shift(totals, columns * size), (starts, 1, indices, start, columns, values, sampled)
        for tile in range((out[1] + size - 1) // size):
            for column in range(first, last):
                store(full(zero, bias[column]) if wanted & BIAS else zero, totals, column * size)
            if wanted & SAMPLE:
                exchange(zero, partner, tile, first, last - first, shift(partners, first * size), True)
            for row in range(rows):
                low, high, origin = _slots(matrix, row, first, last)
                # This thread's piece of a later row: at about the same place in it, but a jump away.
                ahead = starts[min(row + 2, rows)] - starts[row]
                for slot in range(low + ahead - 16, high + ahead + 16, 16):
                    prefetch(indices, slot)
                    prefetch(values, slot)
                source, shifted = load(zero, tiles, (tile * rows + row) * size), shift(totals, -origin * size)
                for slot in range(low, high):
                    place = indices[slot] * size
                    store(add_scaled(load(zero, shifted, place), values[slot], source), shifted, place)
                if wanted & SAMPLE:
                    product_and_sample(zero, source, shift(partners, -origin * size), lines, low, high)
            exchange(zero, out, tile, first, last - first, shift(totals, first * size), False)

    return run
