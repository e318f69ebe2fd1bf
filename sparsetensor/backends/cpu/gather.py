"""A dense buffer to packed values."""

import torch

from ..interface import Positions
from .launch import Part, kernel, launch, thread_count
from .memory import bits_type, integers, pointer


@kernel
def _gather(value: type, index: type) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        dense_at, indices_at, values_at, nnz = integers(arguments_at, 4)
        dense, indices, values = (
            pointer(dense_at, value),
            pointer(indices_at, index),
            pointer(values_at, value),
        )
        for slot in range(nnz * part // parts, nnz * (part + 1) // parts):
            values[slot] = dense[indices[slot]]
        if part == 0:
            values[nnz] = 0

    return run


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    indices, nnz = positions.indices, positions.nnz
    compiled = _gather(bits_type(values), bits_type(indices))
    launch(compiled, thread_count(nnz), dense.data_ptr(), indices.data_ptr(), values.data_ptr(), nnz)
