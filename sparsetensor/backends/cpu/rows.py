"""An embedding's lookup and its gradient, which touch only the requested rows of the packed weight."""

from typing import NamedTuple

import numpy as np
import torch

from ..interface import Matrix
from .floats import STORED_AS
from .launch import CompiledKernel, KernelBody, kernel, launch, thread_count
from .line_starts import line_starts
from .memory import bits_type, pointer, read_fields, scratch, shift
from .spans import LIST_SLACK, LONGEST_LIST, Mask, gather_span, kernel_mask, list_span, scatter_span

_LIST_ROOM = LONGEST_LIST + LIST_SLACK


class _Arguments(NamedTuple):
    row_starts_at: int
    values_at: int
    start: int
    columns: int
    ids_at: int
    tokens: int
    dense_at: int
    padding_id: int


@kernel
def _copy_rows(value: type, writing: bool) -> KernelBody:
    """`dense[t] = W[ids[t]]` or, if `writing`, `W[ids[t]] = dense[t]` at W's kept entries.

    W has the shape (rows, columns), `ids` (tokens,) and `dense` (tokens, columns). For writing, the ids must
    be distinct, and row `padding_id` is skipped. Each thread handles a range of tokens.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = read_fields(arguments_at, Mask)
        arguments = read_fields(arguments_at + 8 * len(mask), _Arguments)
        starts, values = pointer(arguments.row_starts_at, np.int64), pointer(arguments.values_at, value)
        for token in range(arguments.tokens * part // parts, arguments.tokens * (part + 1) // parts):
            row = pointer(arguments.ids_at, np.int64)[token]
            low = arguments.start + row * arguments.columns
            high = low + arguments.columns
            dense = shift(pointer(arguments.dense_at, value), token * arguments.columns - low)
            if not writing:
                scatter_span(mask, low, high, starts[row], values, dense, value(0))
            elif row != arguments.padding_id:
                gather_span(mask, low, high, starts[row], starts[row + 1], dense, values)

    return run


@kernel
def _add_rows(value: type) -> KernelBody:
    """`W[ids[t]] += dense[t]` at W's kept entries, except in row `padding_id`.

    The shapes are the same as in `_copy_rows`. Each row belongs to one thread, which adds that row's tokens
    in order.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = read_fields(arguments_at, Mask)
        arguments = read_fields(arguments_at + 8 * len(mask), _Arguments)
        values, kept = pointer(arguments.values_at, value), scratch(pointer(0, np.uint16), _LIST_ROOM)
        for token in range(arguments.tokens):
            row = pointer(arguments.ids_at, np.int64)[token]
            if row % parts != part or row == arguments.padding_id:
                continue
            slot, columns = pointer(arguments.row_starts_at, np.int64)[row], arguments.columns
            low = arguments.start + row * columns
            for left in range(0, columns, LONGEST_LIST):
                dense = shift(pointer(arguments.dense_at, value), token * columns + left)
                count = list_span(mask, low + left, low + min(left + LONGEST_LIST, columns), slot, kept)
                for entry in range(count):
                    values[slot + entry] += dense[kept[entry]]
                slot += count

    return run


def _launch(
    compiled: CompiledKernel, matrix: Matrix, ids: torch.Tensor, dense: torch.Tensor, padding_id: int
) -> None:
    positions, values, start, _, columns = matrix
    starts = line_starts(matrix, by_columns=False)
    arguments = _Arguments(
        row_starts_at=starts.data_ptr(),
        values_at=values.data_ptr(),
        start=start,
        columns=columns,
        ids_at=ids.data_ptr(),
        tokens=ids.numel(),
        dense_at=dense.data_ptr(),
        padding_id=padding_id,
    )
    launch(compiled, kernel_mask(positions) + arguments, threads=thread_count(dense.numel()))


def look_up(matrix: Matrix, ids: torch.Tensor, out: torch.Tensor) -> None:
    _launch(_copy_rows(bits_type(out.dtype), writing=False), matrix, ids, out, padding_id=-1)


def sum_rows(matrix: Matrix, ids: torch.Tensor, rows: torch.Tensor, padding_id: int) -> None:
    if rows.itemsize > 2:
        _launch(_add_rows(STORED_AS[rows.dtype]), matrix, ids, rows, padding_id)
        return
    # A 16-bit row is summed in float32 first, so that it is rounded once.
    distinct, places = ids.view(-1).unique(return_inverse=True)
    sums = rows.new_zeros(len(distinct), matrix.columns, dtype=torch.float32)
    sums.index_add_(0, places, rows.view(-1, matrix.columns).float())
    compiled = _copy_rows(bits_type(rows.dtype), writing=True)
    _launch(compiled, matrix, distinct, sums.to(rows.dtype), padding_id)
