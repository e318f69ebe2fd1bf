"""Packed values to a dense buffer, a block at a time so that the values land in cache."""

from typing import Any

import torch
from numba import prange

from ..interface import BLOCK, Positions
from .launch import launch, serial, thread_count, threaded
from .memory import bits_type, clear, pointer


@serial
def _part(args: tuple[Any, ...], part: int, parts: int) -> None:
    values_at, indices_at, starts_at, out_at, value_type, index_type, nnz, start, stop = args
    values, out = pointer(values_at, value_type, 0), pointer(out_at, value_type, -start)
    indices, starts = pointer(indices_at, index_type, 0), pointer(starts_at, index_type, 0)
    background = values[nnz]
    first_block = start // BLOCK
    blocks = (stop + BLOCK - 1) // BLOCK - first_block
    for block in range(first_block + blocks * part // parts, first_block + blocks * (part + 1) // parts):
        low, high = max(block * BLOCK, start), min((block + 1) * BLOCK, stop)
        first, last = starts[block], starts[block + 1]
        while first < last and indices[first] < low:
            first += 1
        while first < last and indices[last - 1] >= high:
            last -= 1
        if background == 0:
            clear(pointer(out_at, value_type, low - start), high - low)
        else:
            for position in range(low, high):
                out[position] = background
        for slot in range(first, last):
            out[indices[slot]] = values[slot]


@threaded
def _all_parts(parts: int, *args: Any) -> None:
    for part in prange(parts):
        _part(args, part, parts)


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    indices, length = positions.indices, out.numel()
    addresses = values.data_ptr(), indices.data_ptr(), positions.starts(BLOCK).data_ptr(), out.data_ptr()
    args = *addresses, bits_type(values), bits_type(indices), positions.nnz, start, start + length
    launch(_part, _all_parts, thread_count(length), args)
