"""Products of a few tokens with a matrix that has a bitmask: `out = source @ M.T + bias`, for M the matrix or
its transpose, with `source` of shape (tokens, features).

Each step spreads the next packed values over a register, with zeros where pruned, and multiplies as a dense
product would. So the values and the bitmask are read once, in order, and an inf or NaN spreads as it should.
Three rows go at once, from three parts of a thread's share: they reuse what is loaded of the tokens, and
three streams draw more from memory than one. Tokens go in groups of a constant size.
"""

from typing import Any, NamedTuple

import numpy as np

from .bitmasks import count_bits, expand_floats, lane_of, step_entries, step_marks
from .floats import converted
from .launch import Part, helper, kernel
from .memory import Pointer, address_of, count_up, like_at, named, pointer, prefetch, scratch, shift
from .spans import bits_in
from .token_groups import add_repeated, add_repeated_at, splat_each, sum_each, zero_floats
from .vectors import Vector, add, load, store, width

# Rows are padded to a multiple of this many entries.
WORD = 64
_AHEAD_BYTES = 768


class Call(NamedTuple):
    """What changes from call to call. `bias_at` may be 0."""

    shape_at: int
    values_at: int
    source_at: int
    bias_at: int
    out_at: int
    work_at: int
    # Zero at first. Threads count themselves here as they finish.
    finished: int


class Shape(NamedTuple):
    bitmask_at: int
    nnz: int
    start: int
    rows: int
    columns: int
    padded_columns: int
    tokens: int
    row_starts_at: int
    # For the transposed product: the parts into which the rows are cut, whatever the number of threads.
    panels: int
    # Each thread's work memory begins with room for three copied rows, of this many bytes each.
    row_bytes: int


def _steps_at_once(entries: int) -> int:
    """The steps that share a prefetch. More than 32 entries at once make AVX2 spill registers."""
    return max(2, 32 // entries)


@helper
def _row(shape: Shape, values: Pointer, row: int, end: int, room_at: int) -> tuple[Pointer, Pointer]:
    """A row's bitmask and values, where whole steps may read them. A row at or past `end` is empty.

    That is where they lie, unless the row does not begin at a byte and end at a word, or its values are among
    the last: then they are copied.
    """
    low, starts = shape.start + row * shape.columns, pointer(shape.row_starts_at, np.int64)
    bitmask, copied = pointer(shape.bitmask_at, np.uint8), pointer(room_at, np.int64)
    if row < end and low & 7 == 0 and shape.columns == shape.padded_columns:
        bitmask = shift(bitmask, low >> 3)
    else:
        for word in range(shape.padded_columns // WORD):
            copied[word] = bits_in(bitmask, low + WORD * word, low + shape.columns) if row < end else 0
        bitmask = pointer(room_at, np.uint8)
    if row < end and starts[row + 1] + WORD <= shape.nnz:
        return bitmask, shift(values, starts[row])
    own = like_at(values, room_at + shape.padded_columns // 8)
    if row < end:
        for slot in range(starts[row + 1] - starts[row]):
            own[slot] = values[starts[row] + slot]
    return bitmask, own


@helper
def _three_rows(
    shape: Shape, values: Pointer, row: int, apart: int, end: int, room_at: int
) -> tuple[Any, ...]:
    return (
        _row(shape, values, row, end, room_at),
        _row(shape, values, row + apart, end, room_at + shape.row_bytes),
        _row(shape, values, row + 2 * apart, end, room_at + 2 * shape.row_bytes),
    )


@helper
def _step(row: tuple[Pointer, Pointer], step: int) -> tuple[Vector, tuple[Pointer, Pointer]]:
    """The weights of a step, and the row with its values moved on past them."""
    bitmask, values = row
    marks = step_marks(values, bitmask, step)
    return expand_floats(values, marks), (bitmask, shift(values, count_bits(marks)))


@helper
def _announce(row: tuple[Pointer, Pointer]) -> None:
    prefetch(pointer(address_of(row[1]), np.uint8), _AHEAD_BYTES)


@helper
def _place(values: Pointer, entries: int, group: int, padded: int, token: int, column: int) -> int:
    """Where a token's column lies in the layout that steps read: by group, step, token and lane."""
    within = column & (entries - 1)
    return (
        (token // group * padded + column - within) * group
        + token % group * entries
        + lane_of(values, within)
    )


@kernel
def along_rows(value: type, operand: type, group: int) -> Part:
    """The product with the matrix itself: a dot product for each row and token."""
    entries = step_entries(np.dtype(value).itemsize)
    lanes, steps = group * entries, _steps_at_once(entries)

    def run(arguments_at: int, part: int, parts: int) -> None:
        call = named(arguments_at, Call)
        shape, zero = named(call.shape_at, Shape), zero_floats(lanes)
        values, padded, groups = (
            pointer(call.values_at, value),
            shape.padded_columns,
            (shape.tokens + group - 1) // group,
        )
        source, bias, out = (
            pointer(call.source_at, operand),
            pointer(call.bias_at, operand),
            pointer(call.out_at, operand),
        )
        room_at = call.work_at + part * (3 * shape.row_bytes + 4 * groups * group * padded)
        tokens = pointer(room_at + 3 * shape.row_bytes, np.float32)
        sums = scratch(tokens, group)
        for place in range(0, groups * group * padded, lanes):
            store(zero, tokens, place)
        for token in range(shape.tokens):
            for column in range(shape.columns):
                place = _place(values, entries, group, padded, token, column)
                tokens[place] = converted(source[token * shape.columns + column], tokens)
        first, end = shape.rows * part // parts, shape.rows * (part + 1) // parts
        apart = (end - first + 2) // 3
        for row in range(first, first + apart):
            rows = _three_rows(shape, values, row, apart, end, room_at)
            for token in range(0, shape.tokens, group):
                (a, b, c), total_a, total_b, total_c, these = (
                    rows,
                    zero,
                    zero,
                    zero,
                    shift(tokens, token * padded),
                )
                for run_of_steps in range(padded // (steps * entries)):
                    _announce(a), _announce(b), _announce(c)
                    for within in range(steps):
                        step = run_of_steps * steps + within
                        (weights_a, a), (weights_b, b), (weights_c, c) = (
                            _step(a, step),
                            _step(b, step),
                            _step(c, step),
                        )
                        inputs = shift(these, step * lanes)
                        total_a, total_b, total_c = add_repeated(
                            (total_a, total_b, total_c), (weights_a, weights_b, weights_c), inputs
                        )
                for line, total in ((row, total_a), (row + apart, total_b), (row + 2 * apart, total_c)):
                    if line < end:
                        sum_each(total, entries, sums)
                        added = converted(bias[line], sums) if call.bias_at else np.float32(0)
                        for member in range(min(group, shape.tokens - token)):
                            out[(token + member) * shape.rows + line] = converted(sums[member] + added, out)

    return run


@helper
def _scales(
    zero: Vector,
    entries: int,
    source: Pointer,
    tokens: tuple[int, int],
    rows: tuple[int, int, int],
    each: Pointer,
) -> Vector:
    """A group of tokens' entries for one row, each over a step's lanes. Zero past the last token or row."""
    (token, count), (row, end, pitch) = tokens, rows
    for member in range(width(zero) // entries):
        present = token + member < count and row < end
        each[member] = converted(source[(token + member) * pitch + row], each) if present else np.float32(0)
    return splat_each(zero, entries, each)


@kernel
def across_rows(value: type, operand: type, group: int) -> Part:
    """The transposed product: each row, times a token's entry for it, is added to that token's totals.

    Each panel of rows has totals of its own. The last thread to finish adds them up, always in one order.
    """
    entries = step_entries(np.dtype(value).itemsize)
    lanes, steps = group * entries, _steps_at_once(entries)

    def run(arguments_at: int, part: int, parts: int) -> None:
        call = named(arguments_at, Call)
        shape, zero = named(call.shape_at, Shape), zero_floats(lanes)
        values, padded, groups = (
            pointer(call.values_at, value),
            shape.padded_columns,
            (shape.tokens + group - 1) // group,
        )
        source, bias, out = (
            pointer(call.source_at, operand),
            pointer(call.bias_at, operand),
            pointer(call.out_at, operand),
        )
        room_at, size = call.work_at + part * 3 * shape.row_bytes, groups * group * padded
        all_totals = pointer(call.work_at + parts * 3 * shape.row_bytes, np.float32)
        each = scratch(all_totals, group)
        for panel in range(shape.panels * part // parts, shape.panels * (part + 1) // parts):
            first, end = shape.rows * panel // shape.panels, shape.rows * (panel + 1) // shape.panels
            apart = (end - first + 2) // 3
            for place in range(0, size, lanes):
                store(zero, all_totals, panel * size + place)
            for row in range(first, first + apart):
                rows = _three_rows(shape, values, row, apart, end, room_at)
                for token in range(0, shape.tokens, group):
                    (a, b, c), totals, these = (
                        rows,
                        shift(all_totals, panel * size + token * padded),
                        (token, shape.tokens),
                    )
                    scales_a = _scales(zero, entries, source, these, (row, end, shape.rows), each)
                    scales_b = _scales(zero, entries, source, these, (row + apart, end, shape.rows), each)
                    scales_c = _scales(zero, entries, source, these, (row + 2 * apart, end, shape.rows), each)
                    for run_of_steps in range(padded // (steps * entries)):
                        _announce(a), _announce(b), _announce(c)
                        for within in range(steps):
                            step = run_of_steps * steps + within
                            (weights_a, a), (weights_b, b), (weights_c, c) = (
                                _step(a, step),
                                _step(b, step),
                                _step(c, step),
                            )
                            add_repeated_at(
                                shift(totals, step * lanes),
                                (weights_a, weights_b, weights_c),
                                (scales_a, scales_b, scales_c),
                            )
        if count_up(arguments_at + 8 * (len(call) - 1)) < parts:
            return
        for panel in range(1, shape.panels):
            for place in range(0, size, lanes):
                store(
                    add(load(zero, all_totals, place), load(zero, all_totals, panel * size + place)),
                    all_totals,
                    place,
                )
        for token in range(shape.tokens):
            for column in range(shape.columns):
                total = all_totals[_place(values, entries, group, padded, token, column)]
                added = converted(bias[column], each) if call.bias_at else np.float32(0)
                out[token * shape.columns + column] = converted(total + added, out)

    return run
