"""An embedding's lookup and its gradient, touching only the rows asked for."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..interface import Matrix
from .floats import STORED_AS
from .launch import Part, kernel, launch, thread_count
from .line_starts import line_starts
from .memory import bits_type, named, pointer, scratch, shift
from .spans import LIST_SLACK, LONGEST_LIST, Mask, gather_span, list_span, mask_of, scatter_span

_LIST_ROOM = LONGEST_LIST + LIST_SLACK


class _Arguments(NamedTuple):
    row_starts_at: int
    values_at: int
    start: int
    columns: int
    ids_at: int
    tokens: int
    dense_at: int
    skip: int


@kernel
def _copy_rows(value: type, writing: bool) -> Part:
    """Between each token's dense row and the matrix's row with its id. To write, the ids must differ."""

    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = named(arguments_at, Mask)
        given = named(arguments_at + 8 * len(mask), _Arguments)
        starts, values = pointer(given.row_starts_at, np.int64), pointer(given.values_at, value)
        for token in range(given.tokens * part // parts, given.tokens * (part + 1) // parts):
            row = pointer(given.ids_at, np.int64)[token]
            low = given.start + row * given.columns
            dense = shift(pointer(given.dense_at, value), token * given.columns - low)
            if not writing:
                scatter_span(mask, low, low + given.columns, starts[row], values, dense, value(0), False)
            elif row != given.skip:
                gather_span(mask, low, low + given.columns, starts[row], starts[row + 1], dense, values)

    return run


@kernel
def _add_rows(value: type) -> Part:
    """A row belongs to one thread, which takes its tokens in order."""

    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = named(arguments_at, Mask)
        given = named(arguments_at + 8 * len(mask), _Arguments)
        values, kept = pointer(given.values_at, value), scratch(pointer(0, np.uint16), _LIST_ROOM)
        for token in range(given.tokens):
            row = pointer(given.ids_at, np.int64)[token]
            if row % parts != part or row == given.skip:
                continue
            slot, low = pointer(given.row_starts_at, np.int64)[row], given.start + row * given.columns
            for left in range(0, given.columns, LONGEST_LIST):
                dense = shift(pointer(given.dense_at, value), token * given.columns + left)
                count = list_span(mask, low + left, low + min(left + LONGEST_LIST, given.columns), slot, kept)
                for entry in range(count):
                    values[slot + entry] += dense[kept[entry]]
                slot += count

    return run


def _launch(compiled: Any, matrix: Matrix, ids: torch.Tensor, dense: torch.Tensor, skip: int) -> None:
    positions, values, start, _, columns = matrix
    starts = line_starts(matrix, by_columns=False)
    given = _Arguments(
        starts.data_ptr(),
        values.data_ptr(),
        start,
        columns,
        ids.data_ptr(),
        ids.numel(),
        dense.data_ptr(),
        skip,
    )
    launch(compiled, thread_count(dense.numel()), *mask_of(positions), *given)


def look_up(matrix: Matrix, ids: torch.Tensor, out: torch.Tensor) -> None:
    _launch(_copy_rows(bits_type(out), False), matrix, ids, out, -1)


def sum_rows(matrix: Matrix, ids: torch.Tensor, rows: torch.Tensor, skip: int) -> None:
    if rows.itemsize > 2:
        _launch(_add_rows(STORED_AS[rows.dtype]), matrix, ids, rows, skip)
        return
    # A 16-bit row is summed in float32 first, so that it is rounded once.
    distinct, places = ids.view(-1).unique(return_inverse=True)
    sums = rows.new_zeros(len(distinct), matrix.columns, dtype=torch.float32)
    sums.index_add_(0, places, rows.view(-1, matrix.columns).float())
    _launch(_copy_rows(bits_type(rows), True), matrix, distinct, sums.to(rows.dtype), skip)
