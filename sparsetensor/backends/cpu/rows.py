"""An embedding's lookup and its gradient, which touch only the requested rows of the packed weight."""

from typing import NamedTuple

import numpy as np
import torch

from ..interface import Matrix
from .compiling import KernelBody, kernel
from .launch import launch, thread_count
from .line_starts import line_starts
from .memory import bits_type, pointer, read_fields, shift
from .spans import Mask, gather_span, kernel_mask, scatter_span


class _Arguments(NamedTuple):
    row_starts_at: int
    values_at: int
    start: int
    columns: int
    ids_at: int
    tokens: int
    dense_at: int
    writing: int
    padding_id: int


@kernel
def _copy_rows(value: type) -> KernelBody:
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
            if not arguments.writing:
                scatter_span(mask, low, high, starts[row], values, dense, value(0))
            elif row != arguments.padding_id:
                gather_span(mask, low, high, starts[row], starts[row + 1], dense, values)

    return run


def _launch(
    matrix: Matrix, ids: torch.Tensor, dense: torch.Tensor, *, writing: bool, padding_id: int = -1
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
        writing=writing,
        padding_id=padding_id,
    )
    compiled = _copy_rows(bits_type(dense.dtype))
    launch(compiled, kernel_mask(positions) + arguments, threads=thread_count(dense.numel()))


def look_up(matrix: Matrix, ids: torch.Tensor, out: torch.Tensor) -> None:
    _launch(matrix, ids, out, writing=False)


def sum_rows(matrix: Matrix, ids: torch.Tensor, rows: torch.Tensor, padding_id: int) -> None:
    distinct, places = ids.view(-1).unique(return_inverse=True)
    # 16-bit rows are summed in float32, so that they are rounded only once.
    wide = rows.view(-1, matrix.columns).to(torch.promote_types(rows.dtype, torch.float32))
    sums = wide.new_zeros(len(distinct), matrix.columns).index_add_(0, places, wide)
    _launch(matrix, distinct, sums.to(rows.dtype), writing=True, padding_id=padding_id)
