"""An embedding's lookup and its gradient, touching only the rows asked for."""

import numpy as np
import torch

from ..interface import Matrix
from .launch import Part, kernel, launch, thread_count
from .memory import bits_type, integers, pointer, shift
from .products import row_starts
from .tiles import FLOATS


@kernel
def _rows(value: type, index: type, adding: bool) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        starts_at, indices_at, values_at, start, columns, ids_at, count, dense_at, skip = integers(
            arguments_at, 9
        )
        starts, indices = pointer(starts_at, index), pointer(indices_at, index)
        values, ids = pointer(values_at, value), pointer(ids_at, np.int64)
        # When adding, a row belongs to one thread, which takes its tokens in order.
        for token in range(count) if adding else range(count * part // parts, count * (part + 1) // parts):
            row, dense = ids[token], shift(pointer(dense_at, value), token * columns)
            origin = start + row * columns
            if not adding:
                for column in range(columns):
                    dense[column] = 0
                for slot in range(starts[row], starts[row + 1]):
                    dense[indices[slot] - origin] = values[slot]
            elif row % parts == part and row != skip:
                for slot in range(starts[row], starts[row + 1]):
                    values[slot] += dense[indices[slot] - origin]

    return run


def _launch(
    matrix: Matrix, ids: torch.Tensor, dense: torch.Tensor, value: type, adding: bool, skip: int
) -> None:
    positions, values, start, _, columns = matrix
    starts, indices = row_starts(matrix, columns), positions.indices
    launch(
        _rows(value, bits_type(indices), adding),
        thread_count(dense.numel()),
        *(starts.data_ptr(), indices.data_ptr(), values.data_ptr(), start, columns),
        *(ids.data_ptr(), ids.numel(), dense.data_ptr(), skip),
    )


def look_up(matrix: Matrix, ids: torch.Tensor, out: torch.Tensor) -> None:
    _launch(matrix, ids, out, bits_type(out), False, -1)


def add_rows(matrix: Matrix, ids: torch.Tensor, rows: torch.Tensor, skip: int) -> None:
    _launch(matrix, ids, rows, FLOATS[rows.dtype], True, skip)
