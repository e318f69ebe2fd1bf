"""Products of a few tokens with a matrix that has a bitmask: `out = source @ M.T + bias`, for M the matrix or
its transpose, with `source` of shape (tokens, features).

Each step spreads the next packed values over a register, with zeros where pruned, and multiplies as a dense
product would. So the values and the bitmask are read once, in order, and an inf or NaN spreads as it should.
Three rows go at once, from three parts of a thread's share: they reuse what is loaded of the tokens, and
three streams draw more from memory than one. Tokens go in groups of a constant size.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from .bitmasks import copy_step, count_bits, expand_floats, lane_of, step_entries, step_marks
from .features import HAS_BFLOAT16_DOT, PATH, VectorPath
from .floats import STORED_AS, converted
from .launch import Part, helper, inlined_helper, kernel
from .memory import Pointer, address_of, count_up, like_at, named, pointer, prefetch_once, scratch, shift
from .spans import bits_in
from .token_groups import add_repeated, add_repeated_at, splat_each, sum_each, zero_floats
from .vectors import Vector, add, load, store, width

# Rows are padded to a multiple of this many entries.
WORD = 64
# How far ahead values and marks are prefetched.
_AHEAD_BYTES, _MARKS_AHEAD_BYTES = 2048, 512

# A row's bitmask, and its next values.
Row = tuple[Pointer, Pointer]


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
    thread_bytes: int


def _steps_at_once(entries: int) -> int:
    """The steps that share a prefetch. More than 32 entries at once make AVX2 spill registers."""
    return max(2, 32 // entries)


@inlined_helper
def _row(shape: Shape, values: Pointer, row: int, end: int, room_at: int) -> Row:
    """A row's bitmask and values, where whole steps may read them. A row at or past `end` is empty.

    That is where they lie, unless the row does not begin at a byte and end at a word, or its values are among
    the last: then they are copied.
    """
    low, starts = shape.start + row * shape.columns, pointer(shape.row_starts_at, np.int64)
    bitmask, copied = pointer(shape.bitmask_at, np.uint8), pointer(room_at, np.int64)
    if row < end and low & 7 == 0 and shape.columns == shape.padded_columns:
        bitmask = shift(bitmask, low >> 3)
        for byte in range(0, shape.columns >> 3, 64):
            prefetch_once(bitmask, byte + _MARKS_AHEAD_BYTES)
        prefetch_once(starts, row + 16)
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


@inlined_helper
def _three_rows(
    shape: Shape, values: Pointer, row: int, apart: int, end: int, room_at: int
) -> tuple[Any, ...]:
    return (
        _row(shape, values, row, end, room_at),
        _row(shape, values, row + apart, end, room_at + shape.row_bytes),
        _row(shape, values, row + 2 * apart, end, room_at + 2 * shape.row_bytes),
    )


@helper
def _step(row: Row, step: int, inputs: Pointer) -> tuple[Vector, Row]:
    """The weights of a step, to go with such inputs, and the row with its values moved on past them."""
    bitmask, values = row
    marks = step_marks(values, bitmask, step)
    return expand_floats(values, marks, inputs), (bitmask, shift(values, count_bits(marks)))


@helper
def _three_steps(rows: tuple[Row, Row, Row], step: int, inputs: Pointer) -> tuple[Any, tuple[Row, Row, Row]]:
    (weights_a, a), (weights_b, b) = _step(rows[0], step, inputs), _step(rows[1], step, inputs)
    weights_c, c = _step(rows[2], step, inputs)
    return (weights_a, weights_b, weights_c), (a, b, c)


@helper
def _announce(rows: tuple[Row, Row, Row]) -> None:
    prefetch_once(pointer(address_of(rows[0][1]), np.uint8), _AHEAD_BYTES)
    prefetch_once(pointer(address_of(rows[1][1]), np.uint8), _AHEAD_BYTES)
    prefetch_once(pointer(address_of(rows[2][1]), np.uint8), _AHEAD_BYTES)


@helper
def _place(entries: int, group: int, padded: int, token: int, column: int) -> int:
    """Where a token's step from this column lies in the layout that steps read: by group, step and token."""
    return (token // group * padded + column) * group + token % group * entries


@helper
def _lay_out(
    shape: Shape, values: Pointer, entries: int, group: int, source: Pointer, tokens: Pointer
) -> None:
    """Copy the source into that layout, with zeros past its last token and column."""
    edge = scratch(source, WORD)
    for token in range((shape.tokens + group - 1) // group * group):
        present = shape.columns if token < shape.tokens else 0
        for column in range(0, shape.padded_columns, entries):
            own = shift(source, token * shape.columns + column)
            if column + entries > present:
                for entry in range(entries):
                    edge[entry] = 0
                for entry in range(present - column):
                    edge[entry] = own[entry]
                own = edge
            copy_step(values, own, shift(tokens, _place(entries, group, shape.padded_columns, token, column)))


def multiplies_pairs(value: type, operand: type) -> bool:
    """Whether `along_rows` leaves both sides in bfloat16, for the CPU's dot product."""
    return PATH is VectorPath.VBMI2 and HAS_BFLOAT16_DOT and value is operand is STORED_AS[torch.bfloat16]


@kernel
def along_rows(value: type, operand: type, group: int) -> Part:
    """The product with the matrix itself: a dot product for each row and token."""
    entries = step_entries(np.dtype(value).itemsize)
    element, token_lanes = (
        (operand, entries // 2) if multiplies_pairs(value, operand) else (np.float32, entries)
    )
    lanes, steps = group * token_lanes, _steps_at_once(entries)

    def run(arguments_at: int, part: int, parts: int) -> None:
        call = named(arguments_at, Call)
        shape, zero = named(call.shape_at, Shape), zero_floats(lanes)
        values, padded = pointer(call.values_at, value), shape.padded_columns
        bias, out = pointer(call.bias_at, operand), pointer(call.out_at, operand)
        room_at = call.work_at + part * shape.thread_bytes
        tokens, sums = pointer(room_at + 3 * shape.row_bytes, element), scratch(pointer(0, np.float32), group)
        _lay_out(shape, values, entries, group, pointer(call.source_at, operand), tokens)
        first, end = shape.rows * part // parts, shape.rows * (part + 1) // parts
        apart = (end - first + 2) // 3
        for row in range(first, first + apart):
            beginnings = _three_rows(shape, values, row, apart, end, room_at)
            for token in range(0, shape.tokens, group):
                rows, totals, these = beginnings, (zero, zero, zero), shift(tokens, token * padded)
                for run_of_steps in range(padded // (steps * entries)):
                    _announce(rows)
                    for within in range(steps):
                        step = run_of_steps * steps + within
                        weights, rows = _three_steps(rows, step, tokens)
                        totals = add_repeated(totals, weights, shift(these, step * group * entries))
                for line, total in ((row, totals[0]), (row + apart, totals[1]), (row + 2 * apart, totals[2])):
                    if line < end:
                        sum_each(total, token_lanes, sums)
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
        values, padded = pointer(call.values_at, value), shape.padded_columns
        source, bias = pointer(call.source_at, operand), pointer(call.bias_at, operand)
        room_at, size = (
            call.work_at + part * shape.thread_bytes,
            (shape.tokens + group - 1) // group * group * padded,
        )
        all_totals, out = (
            pointer(call.work_at + parts * shape.thread_bytes, np.float32),
            pointer(call.out_at, operand),
        )
        each = scratch(all_totals, group)
        for panel in range(shape.panels * part // parts, shape.panels * (part + 1) // parts):
            first, end = shape.rows * panel // shape.panels, shape.rows * (panel + 1) // shape.panels
            apart = (end - first + 2) // 3
            for place in range(0, size, lanes):
                store(zero, all_totals, panel * size + place)
            for row in range(first, first + apart):
                beginnings = _three_rows(shape, values, row, apart, end, room_at)
                for token in range(0, shape.tokens, group):
                    rows, these = beginnings, (token, shape.tokens)
                    totals = shift(all_totals, panel * size + token * padded)
                    scales = (
                        _scales(zero, entries, source, these, (row, end, shape.rows), each),
                        _scales(zero, entries, source, these, (row + apart, end, shape.rows), each),
                        _scales(zero, entries, source, these, (row + 2 * apart, end, shape.rows), each),
                    )
                    for run_of_steps in range(padded // (steps * entries)):
                        _announce(rows)
                        for within in range(steps):
                            step = run_of_steps * steps + within
                            weights, rows = _three_steps(rows, step, totals)
                            add_repeated_at(shift(totals, step * lanes), weights, scales)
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
                step_at = _place(entries, group, padded, token, column & -entries)
                total = all_totals[step_at + lane_of(values, column & (entries - 1))]
                added = converted(bias[column], each) if call.bias_at else np.float32(0)
                out[token * shape.columns + column] = converted(total + added, out)

    return run
