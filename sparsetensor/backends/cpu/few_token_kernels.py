"""The kernels for products of a few tokens, as in generation. `few_tokens.py` prepares and launches them.

They compute `out = source @ M.T + bias`, where M is the matrix or its transpose, and `source` has the shape
(tokens, features).

With few tokens, most of the time goes into reading the weight. Each step expands the next packed values into
a register, with zeros where pruned, and multiplies as a dense product would. So the values and the bitmask
are read once, in order, and an inf or NaN spreads as in a dense product.

A thread processes three rows at once, one from each third of its range. The three rows share the loads of the
input, and three streams get more memory bandwidth than one. Tokens are processed in groups of one, four or
eight.
"""

from typing import NamedTuple

import numpy as np
import torch

from .bitmasks import copy_step, count_bits, expand_floats, lane_of, step_entries, step_marks
from .compiling import KernelBody, helper, kernel
from .features import HAS_BFLOAT16_DOT, PATH, VectorPath
from .floats import STORED_AS, converted
from .memory import (
    address_of,
    atomic_increment,
    pointer,
    pointer_like,
    prefetch_once,
    read_fields,
    scratch,
    shift,
)
from .numba_types import Pointer, Vector
from .spans import bits_in, integer_at
from .token_groups import add_products, add_scaled_rows_at, splat_each, sum_each, zero_floats
from .vectors import add, load, store

# Rows are padded to a multiple of this many entries.
WORD = 64
# How far ahead values and marks are prefetched.
_AHEAD_BYTES, _MARKS_AHEAD_BYTES = 2048, 512


class Row(NamedTuple):
    """A cursor in a row of the matrix: the row's bitmask, and its next packed values."""

    bitmask: Pointer
    values: Pointer


class FewTokenCall(NamedTuple):
    """The arguments that change from call to call. `bias_at` is 0 if there is no bias."""

    shape_at: int
    values_at: int
    source_at: int
    bias_at: int
    out_at: int
    work_at: int
    # Starts at zero, and each thread increments it when it finishes. This must be the last field.
    finished: int = 0


class FewTokenShape(NamedTuple):
    """The arguments that are the same for every call with one matrix and number of tokens."""

    code_at: int
    # The size of an index, or 0 if the code is a bitmask.
    index_bytes: int
    nnz: int
    start: int
    rows: int
    columns: int
    padded_columns: int
    tokens: int
    row_starts_at: int
    # For the transposed product: the number of groups of rows. It does not depend on the thread count.
    panels: int
    # Each thread's work memory begins with room for three copied rows, of this many bytes each.
    row_bytes: int
    thread_bytes: int


def _steps_at_once(entries: int) -> int:
    """Return how many steps share a prefetch. More than 32 entries at once make AVX2 spill registers."""
    return max(2, 32 // entries)


@helper
def _row(shape: FewTokenShape, values: Pointer, row: int, end: int, room_at: int) -> Row:
    """Return a row's bitmask and values, in memory where whole steps can safely read them.

    Both are usually read in place. The bitmask is written to `room_at` if the mask is stored as indices, or
    if the row does not begin at a byte boundary or is not a whole number of words long. The values are copied
    there if they are near the end of their buffer. A row at or past `end` is empty.
    """
    low, starts = shape.start + row * shape.columns, pointer(shape.row_starts_at, np.int64)
    bitmask, copied = pointer(room_at, np.uint8), pointer(room_at, np.int64)
    code = pointer(shape.code_at, np.uint8)
    if row >= end or shape.index_bytes:
        for word in range(shape.padded_columns // WORD):
            copied[word] = 0
        for slot in range(starts[min(row, end)], starts[min(row + 1, end)]):
            column = integer_at(shape.code_at, shape.index_bytes, slot) - low
            copied[column // WORD] |= 1 << column % WORD
    elif low & 7 == 0 and shape.columns == shape.padded_columns:
        bitmask = shift(code, low >> 3)
        for byte in range(0, shape.columns >> 3, 64):
            prefetch_once(bitmask, byte + _MARKS_AHEAD_BYTES)
        prefetch_once(starts, row + 16)
    else:
        for word in range(shape.padded_columns // WORD):
            copied[word] = bits_in(code, low + WORD * word, low + shape.columns)
    if row < end and starts[row + 1] + WORD <= shape.nnz:
        return Row(bitmask, shift(values, starts[row]))
    own = pointer_like(values, room_at + shape.padded_columns // 8)
    if row < end:
        for slot in range(starts[row + 1] - starts[row]):
            own[slot] = values[starts[row] + slot]
    return Row(bitmask, own)


@helper
def _three_rows(
    shape: FewTokenShape, values: Pointer, row: int, stride: int, end: int, room_at: int
) -> tuple[Row, Row, Row]:
    """Return `_row` for three rows that are `stride` rows apart."""
    return (
        _row(shape, values, row, end, room_at),
        _row(shape, values, row + stride, end, room_at + shape.row_bytes),
        _row(shape, values, row + 2 * stride, end, room_at + 2 * shape.row_bytes),
    )


@helper
def _step(row: Row, step: int, inputs: Pointer) -> tuple[Vector, Row]:
    """Return a step's weights, in the form that suits `inputs`, and the row's cursor advanced past them."""
    bitmask, values = row
    marks = step_marks(values, bitmask, step)
    return expand_floats(values, marks, inputs), Row(bitmask, shift(values, count_bits(marks)))


@helper
def _three_steps(
    rows: tuple[Row, Row, Row], step: int, inputs: Pointer
) -> tuple[tuple[Vector, Vector, Vector], tuple[Row, Row, Row]]:
    a, b, c = rows
    weights_a, a = _step(a, step, inputs)
    weights_b, b = _step(b, step, inputs)
    weights_c, c = _step(c, step, inputs)
    return (weights_a, weights_b, weights_c), (a, b, c)


@helper
def _prefetch_ahead(rows: tuple[Row, Row, Row]) -> None:
    """Prefetch the values that three rows will soon need."""
    a, b, c = rows
    prefetch_once(pointer(address_of(a.values), np.uint8), _AHEAD_BYTES)
    prefetch_once(pointer(address_of(b.values), np.uint8), _AHEAD_BYTES)
    prefetch_once(pointer(address_of(c.values), np.uint8), _AHEAD_BYTES)


@helper
def _place(entries: int, group: int, padded: int, token: int, column: int) -> int:
    """Return the offset, in the layout of `_lay_out`, of the step that begins at this token and column."""
    return (token // group * padded + column) * group + token % group * entries


@helper
def _lay_out(
    shape: FewTokenShape, values: Pointer, entries: int, group: int, source: Pointer, tokens: Pointer
) -> None:
    """Copy the source into `tokens`, ordered by group, step and token, as the steps read it.

    The padding past the last token and the last column is filled with zeros.
    """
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
    """Return whether `along_rows` keeps both operands in bfloat16, for the CPU's dot product instruction."""
    return PATH is VectorPath.VBMI2 and HAS_BFLOAT16_DOT and value is operand is STORED_AS[torch.bfloat16]


@kernel
def along_rows(value: type, operand: type, group: int) -> KernelBody:
    """`out[t, r] = sum(W[r, c] * source[t, c] for c) + bias[r]`: a dot product for each row and token.

    W has the shape (rows, columns), `source` (tokens, columns) and `out` (tokens, rows). `value` is the type
    of W's values, `operand` the type of the other tensors, and `group` the number of tokens that are
    processed at once. Each thread handles a range of rows.
    """
    entries = step_entries(np.dtype(value).itemsize)
    element, token_lanes = (
        (operand, entries // 2) if multiplies_pairs(value, operand) else (np.float32, entries)
    )
    lanes, steps = group * token_lanes, _steps_at_once(entries)

    def run(arguments_at: int, part: int, parts: int) -> None:
        call = read_fields(arguments_at, FewTokenCall)
        shape, zero = read_fields(call.shape_at, FewTokenShape), zero_floats(lanes)
        values, padded = pointer(call.values_at, value), shape.padded_columns
        bias, out = pointer(call.bias_at, operand), pointer(call.out_at, operand)
        room_at = call.work_at + part * shape.thread_bytes
        tokens, sums = pointer(room_at + 3 * shape.row_bytes, element), scratch(pointer(0, np.float32), group)
        _lay_out(shape, values, entries, group, pointer(call.source_at, operand), tokens)
        first, end = shape.rows * part // parts, shape.rows * (part + 1) // parts
        stride = (end - first + 2) // 3
        for row in range(first, first + stride):
            beginnings = _three_rows(shape, values, row, stride, end, room_at)
            for token in range(0, shape.tokens, group):
                rows, totals, inputs = beginnings, (zero, zero, zero), shift(tokens, token * padded)
                for run_of_steps in range(padded // (steps * entries)):
                    _prefetch_ahead(rows)
                    for within in range(steps):
                        step = run_of_steps * steps + within
                        weights, rows = _three_steps(rows, step, tokens)
                        totals = add_products(totals, weights, shift(inputs, step * group * entries))
                a, b, c = totals
                for line, total in ((row, a), (row + stride, b), (row + 2 * stride, c)):
                    if line < end:
                        sum_each(total, token_lanes, sums)
                        added = converted(bias[line], sums) if call.bias_at else np.float32(0)
                        for member in range(min(group, shape.tokens - token)):
                            out[(token + member) * shape.rows + line] = converted(sums[member] + added, out)

    return run


@helper
def _scales(
    zero: Vector,
    values: Pointer,
    group: int,
    shape: FewTokenShape,
    source: Pointer,
    token: int,
    row: int,
    end: int,
    each: Pointer,
) -> Vector:
    """Return `source[token + n, row]`, repeated over a step's lanes, for each token n of a group.

    The result is zero past the last token, and from row `end` on. `each` is scratch memory for one float per
    token.
    """
    for member in range(group):
        present = token + member < shape.tokens and row < end
        place = (token + member) * shape.rows + row
        each[member] = converted(source[place], each) if present else np.float32(0)
    return splat_each(zero, values, each)


@kernel
def across_rows(value: type, operand: type, group: int) -> KernelBody:
    """`out[t, c] = sum(source[t, r] * W[r, c] for r) + bias[c]`: the transposed product, as in `Conv1D`.

    W has the shape (rows, columns), `source` (tokens, rows) and `out` (tokens, columns). The arguments are
    the same as for `along_rows`. Each row is scaled by a token's input for that row, and added to the token's
    totals. The rows are split into a fixed number of panels, each with its own totals. The last thread to
    finish adds up the panels in a fixed order, so the result does not depend on the thread count.
    """
    entries = step_entries(np.dtype(value).itemsize)
    lanes, steps = group * entries, _steps_at_once(entries)

    def run(arguments_at: int, part: int, parts: int) -> None:
        call = read_fields(arguments_at, FewTokenCall)
        shape, zero = read_fields(call.shape_at, FewTokenShape), zero_floats(lanes)
        values, padded = pointer(call.values_at, value), shape.padded_columns
        source, bias = pointer(call.source_at, operand), pointer(call.bias_at, operand)
        room_at = call.work_at + part * shape.thread_bytes
        size = (shape.tokens + group - 1) // group * group * padded
        all_totals = pointer(call.work_at + parts * shape.thread_bytes, np.float32)
        out = pointer(call.out_at, operand)
        each = scratch(all_totals, group)
        for panel in range(shape.panels * part // parts, shape.panels * (part + 1) // parts):
            first, end = shape.rows * panel // shape.panels, shape.rows * (panel + 1) // shape.panels
            stride = (end - first + 2) // 3
            for place in range(0, size, lanes):
                store(zero, all_totals, panel * size + place)
            for row in range(first, first + stride):
                beginnings = _three_rows(shape, values, row, stride, end, room_at)
                for token in range(0, shape.tokens, group):
                    rows = beginnings
                    totals = shift(all_totals, panel * size + token * padded)
                    scales = (
                        _scales(zero, values, group, shape, source, token, row, end, each),
                        _scales(zero, values, group, shape, source, token, row + stride, end, each),
                        _scales(zero, values, group, shape, source, token, row + 2 * stride, end, each),
                    )
                    for run_of_steps in range(padded // (steps * entries)):
                        _prefetch_ahead(rows)
                        for within in range(steps):
                            step = run_of_steps * steps + within
                            weights, rows = _three_steps(rows, step, totals)
                            add_scaled_rows_at(shift(totals, step * lanes), weights, scales)
        finished_at = arguments_at + 8 * (len(call) - 1)
        if atomic_increment(finished_at) < parts:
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
