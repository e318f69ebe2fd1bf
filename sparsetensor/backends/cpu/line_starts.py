"""Counting the kept entries before each row or column of a matrix, like the offsets of CSR and CSC.

A slot is an index into the packed values, so a row's first slot is the number of kept entries before that
row. The counts are cached in `Positions.tables`.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..interface import Matrix
from .compiling import KernelBody, kernel
from .launch import launch
from .memory import pointer, read_fields, scratch
from .spans import LIST_SLACK, LONGEST_LIST, Mask, kernel_mask, list_span, slot_at

_LIST_ROOM = LONGEST_LIST + LIST_SLACK


class _Arguments(NamedTuple):
    start: int
    rows: int
    columns: int
    by_columns: int
    out_at: int


@kernel
def _count_lines() -> KernelBody:
    """`out[r] = the first slot of row r` or, by columns, `out[c] = the kept entries left of column c`.

    `out` is int64 zeros of the shape (rows + 1,) or (columns + 1,). It runs on one thread.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = read_fields(arguments_at, Mask)
        arguments = read_fields(arguments_at + 8 * len(mask), _Arguments)
        start, rows, columns = arguments.start, arguments.rows, arguments.columns
        out = pointer(arguments.out_at, np.int64)
        if not arguments.by_columns:
            for row in range(rows + 1):
                out[row] = slot_at(mask, start + row * columns)
            return
        slot, kept = slot_at(mask, start), scratch(pointer(0, np.uint16), _LIST_ROOM)
        for origin in range(start, start + rows * columns, columns):
            for left in range(0, columns, LONGEST_LIST):
                count = list_span(mask, origin + left, origin + min(left + LONGEST_LIST, columns), slot, kept)
                for entry in range(count):
                    out[left + kept[entry] + 1] += 1
                slot += count
        for column in range(columns):
            out[column + 1] += out[column]

    return run


def line_starts(matrix: Matrix, *, by_columns: bool) -> torch.Tensor:
    """Return the first slot of each row, followed by the slot after the last row, as int64.

    With `by_columns`, return the number of kept entries to the left of each column, followed by their total.
    """
    positions, _, start, rows, columns = matrix

    def build() -> torch.Tensor:
        out = torch.zeros((columns if by_columns else rows) + 1, dtype=torch.int64, device="cpu")
        arguments = _Arguments(
            start=start, rows=rows, columns=columns, by_columns=by_columns, out_at=out.data_ptr()
        )
        launch(_count_lines(), kernel_mask(positions) + arguments, threads=1)
        return out

    return positions.table(("starts", start, rows, columns, by_columns), build)
