"""Packed values to a dense buffer, a block at a time so that the values land in the L1 cache."""

from typing import Any

import torch
from numba import prange

from ..interface import BLOCK, Positions
from .launch import launch, serial, thread_count, threaded
from .lines import LINE_BYTES, fill_line, finish_streaming, line_length, stream_line
from .memory import Pointer, bits_type, pointer, scratch

# An output this large leaves the cache anyway. Streaming it took 64 MB from 3.6 ms to 1.9 on one thread.
_STREAM_BYTES = 32 * 2**20
_TWO_BLOCKS = 2 * BLOCK


@serial
def _partial_block(out: Pointer, packed: tuple[Any, ...], low: int, high: int) -> None:
    values, indices, starts, background = packed
    if low < high:
        for position in range(low, high):
            out[position] = background
        for slot in range(starts[low // BLOCK], starts[low // BLOCK + 1]):
            if low <= indices[slot] < high:
                out[indices[slot]] = values[slot]


@serial
def _cached_blocks(out: Pointer, packed: tuple[Any, ...], first: int, last: int) -> None:
    """Place each block's values while filling the next: one waits on the L1 cache and the other on L3."""
    values, indices, starts, background = packed
    line = line_length(out)
    for block in range(first - 1, last):
        slot, end = (starts[block], starts[block + 1]) if block >= first else (0, 0)
        position = (block + 1) * BLOCK
        filled = position + BLOCK if block + 1 < last else position
        for _ in range(min((end - slot) // 2, (filled - position) // line)):
            fill_line(out, position, background)
            out[indices[slot]] = values[slot]
            out[indices[slot + 1]] = values[slot + 1]
            position, slot = position + line, slot + 2
        for rest in range(position, filled, line):
            fill_line(out, rest, background)
        for rest in range(slot, end):
            out[indices[rest]] = values[rest]


@serial
def _streamed_blocks(out_at: int, packed: tuple[Any, ...], first: int, last: int) -> None:
    """Build each block in one of two small buffers while writing the other out past the cache."""
    values, indices, starts, background = packed
    out, buffers_at = pointer(out_at, background, 0), scratch(background, _TWO_BLOCKS)
    line = line_length(out)
    for position in range(0, _TWO_BLOCKS, line):
        fill_line(pointer(buffers_at, background, 0), position, background)
    for block in range(first, last + 1):
        slot, end = (starts[block], starts[block + 1]) if block < last else (0, 0)
        building = pointer(buffers_at, background, (block % 2 - block) * BLOCK)
        built = pointer(buffers_at, background, ((block + 1) % 2 - block + 1) * BLOCK)
        for position in range(max(block - 1, first) * BLOCK, block * BLOCK, line):
            stream_line(out, built, position)
            fill_line(built, position, background)
            if slot + 1 < end:
                building[indices[slot]] = values[slot]
                building[indices[slot + 1]] = values[slot + 1]
                slot += 2
        for rest in range(slot, end):
            building[indices[rest]] = values[rest]
    finish_streaming()


@serial
def _part(args: tuple[Any, ...], part: int, parts: int) -> None:
    """`out_at` is where position 0 would be."""
    values_at, indices_at, starts_at, out_at, value_type, index_type, nnz, start, stop, streaming = args
    values, out = pointer(values_at, value_type, 0), pointer(out_at, value_type, 0)
    packed = values, pointer(indices_at, index_type, 0), pointer(starts_at, index_type, 0), values[nnz]
    first_whole = (start + BLOCK - 1) // BLOCK
    whole = max(stop // BLOCK - first_whole, 0)
    first, last = first_whole + whole * part // parts, first_whole + whole * (part + 1) // parts
    if streaming:
        _streamed_blocks(out_at, packed, first, last)
    else:
        _cached_blocks(out, packed, first, last)
    if part == 0:
        _partial_block(out, packed, start, min(first_whole * BLOCK, stop))
        _partial_block(out, packed, (first_whole + whole) * BLOCK, stop)


@threaded
def _all_parts(parts: int, *args: Any) -> None:
    for part in prange(parts):
        _part(args, part, parts)


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    indices, length = positions.indices, out.numel()
    out_at = out.data_ptr() - start * out.element_size()
    streaming = out.nbytes >= _STREAM_BYTES and out_at % LINE_BYTES == 0
    addresses = values.data_ptr(), indices.data_ptr(), positions.starts(BLOCK).data_ptr(), out_at
    args = *addresses, bits_type(values), bits_type(indices), positions.nnz, start, start + length, streaming
    launch(_part, _all_parts, thread_count(length), args)
