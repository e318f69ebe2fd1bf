"""The three ways in which a thread walks its share of a matrix. `products.py` chooses among them.

Each thread owns a range of output features, and so every output and every kept weight's gradient is summed
by one thread, in an order that does not depend on how many there are.
"""

from typing import Any

import numpy as np

from .launch import Part, helper, kernel
from .memory import Pointer, integers, pointer, shift
from .product_lines import BIAS, SAMPLE, run_lines
from .tiles import exchange
from .vectors import add_scaled, full, load, store, width, zeros

# To Numba: (row starts, indices, start, columns) of a matrix.
Rows = Any


@helper
def _arguments(arguments_at: int, value: Any, index: Any, part: int) -> tuple[Any, ...]:
    """What every product kernel takes, and the address of the arguments that are its own."""
    starts_at, indices_at, values_at, start, rows, columns, panel, shares_at = integers(arguments_at, 8)
    tiles_at, tokens, features, length, out_at, bias_at, partner_at, sampled_at, wanted = integers(
        arguments_at + 64, 9
    )
    matrix = pointer(starts_at, index), pointer(indices_at, index), start, columns
    out = pointer(out_at, value), tokens, features, length
    partner = pointer(partner_at, value), tokens, features, length
    outputs = out, partner, pointer(bias_at, value), wanted
    weights = pointer(values_at, value), pointer(sampled_at, value)
    share = integers(shares_at + 24 * part, 3)
    return matrix, weights, rows, panel, share, pointer(tiles_at, value), outputs, arguments_at + 136


@kernel
def by_rows(value: type, index: type, registers: int) -> Part:
    """The product with the matrix itself, a panel of columns at a time."""

    def run(arguments_at: int, part: int, parts: int) -> None:
        matrix, (values, sampled), _, panel, share, tiles, outputs, _ = _arguments(
            arguments_at, value, index, part
        )
        starts, indices, start, columns = matrix
        panels = (columns + panel - 1) // panel
        for number in range(panels):
            lines = shift(starts, number), panels, indices, start, columns, values, sampled
            run_lines(
                zeros(value, registers), tiles, columns, lines, share[0], share[1], outputs, number == 0
            )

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


@kernel
def by_columns(value: type, index: type, registers: int) -> Part:
    """The transposed product: sort a panel of rows by column, and treat the columns as lines.

    The sorted copy lasts for this call. Keeping it would cost 8 bytes a kept weight.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        matrix, (values, sampled), rows, panel, share, tiles, outputs, rest = _arguments(
            arguments_at, value, index, part
        )
        starts_at, cursors_at, picks_at, weights_at, sums_at, places_at = integers(rest, 6)
        (_, indices, _, columns), (first, last, room) = matrix, share
        cursors, sampling = pointer(cursors_at, index), outputs[3] & SAMPLE
        for top in range(0, rows, panel):
            bottom = min(top + panel, rows)
            starts = shift(pointer(starts_at, index), top // panel * (columns + 1))
            offset = room - starts[first]
            picks, places = shift(pointer(picks_at, index), offset), shift(pointer(places_at, index), room)
            weights, sums = shift(pointer(weights_at, value), offset), shift(pointer(sums_at, value), offset)
            for column in range(first, last):
                cursors[column] = starts[column]
            moved = 0
            for row in range(top, bottom):
                low, high, origin = _slots(matrix, row, first, last)
                for slot in range(low, high):
                    place = cursors[indices[slot] - origin]
                    cursors[indices[slot] - origin] = place + 1
                    picks[place], weights[place] = row, values[slot]
                    if sampling:
                        places[moved + slot - low] = place
                moved += high - low
            for place in range(starts[first], starts[last] if sampling else 0):
                sums[place] = 0

            lines = starts, np.int64(1), picks, np.int64(0), np.int64(0), weights, sums
            run_lines(zeros(value, registers), tiles, rows, lines, first, last, outputs, top == 0)

            moved = 0
            for row in range(top, bottom if sampling else 0):
                low, high, _ = _slots(matrix, row, first, last)
                for slot in range(low, high):
                    sampled[slot] = sums[places[moved + slot - low]]
                moved += high - low

    return run


@kernel
def by_spreading(value: type, index: type, registers: int) -> Part:
    """The transposed product for too few tokens to repay a sort: each row adds to its columns' totals."""

    def run(arguments_at: int, part: int, parts: int) -> None:
        matrix, (values, _), rows, _, share, tiles, outputs, rest = _arguments(
            arguments_at, value, index, part
        )
        totals, indices, (first, last, _) = pointer(integers(rest, 1)[0], value), matrix[1], share
        (out, _, bias, wanted), zero = outputs, zeros(value, registers)
        size = width(zero)
        for tile in range((out[1] + size - 1) // size):
            for column in range(first, last):
                store(full(zero, bias[column]) if wanted & BIAS else zero, totals, column * size)
            for row in range(rows):
                low, high, origin = _slots(matrix, row, first, last)
                source, shifted = load(zero, tiles, (tile * rows + row) * size), shift(totals, -origin * size)
                for slot in range(low, high):
                    place = indices[slot] * size
                    store(add_scaled(load(zero, shifted, place), values[slot], source), shifted, place)
            exchange(zero, out, tile, first, last - first, shift(totals, first * size), False)

    return run
