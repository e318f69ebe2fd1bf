"""A dense buffer to packed values."""

from typing import Any

import torch
from numba import prange

from ..interface import Positions
from .launch import launch, serial, thread_count, threaded
from .memory import bits_type, pointer


@serial
def _part(args: tuple[Any, ...], part: int, parts: int) -> None:
    dense_at, indices_at, values_at, value_type, index_type, nnz = args
    dense, values = pointer(dense_at, value_type, 0), pointer(values_at, value_type, 0)
    indices = pointer(indices_at, index_type, 0)
    for slot in range(nnz * part // parts, nnz * (part + 1) // parts):
        values[slot] = dense[indices[slot]]
    if part == 0:
        values[nnz] = 0


@threaded
def _all_parts(parts: int, *args: Any) -> None:
    for part in prange(parts):
        _part(args, part, parts)


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    indices, nnz = positions.indices, positions.nnz
    args = dense.data_ptr(), indices.data_ptr(), values.data_ptr(), bits_type(values), bits_type(indices), nnz
    launch(_part, _all_parts, thread_count(nnz), args)
