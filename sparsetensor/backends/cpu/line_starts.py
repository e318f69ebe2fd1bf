"""A pattern's small tables for each matrix in it: where its rows begin, and what its columns hold."""

import numpy as np
import torch

from ..interface import Matrix
from .launch import Part, kernel, launch
from .memory import integers, named, pointer, scratch
from .spans import LIST_SLACK, LONGEST_LIST, Mask, list_span, mask_of, slot_at

_LIST_ROOM = LONGEST_LIST + LIST_SLACK


@kernel
def _count() -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = named(arguments_at, Mask)
        start, rows, columns, by_columns, out_at = integers(arguments_at + 8 * len(mask), 5)
        out = pointer(out_at, np.int64)
        if not by_columns:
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
    """The first slot of each row, and the end. Or for each column, how many kept entries lie left of it."""
    positions, _, start, rows, columns = matrix

    def build() -> torch.Tensor:
        out = torch.zeros((columns if by_columns else rows) + 1, dtype=torch.int64, device="cpu")
        launch(_count(), 1, *mask_of(positions), start, rows, columns, by_columns, out.data_ptr())
        return out

    return positions.table(("starts", start, rows, columns, by_columns), build)
