"""Packed values to a dense buffer, a block at a time so that the values land in the L1 cache."""

from typing import Any

import torch

from ..interface import BLOCK, Positions
from .launch import Part, helper, kernel, launch, thread_count
from .lines import LINE_BYTES, fill_line, finish_streaming, line_length, stream_line
from .memory import Pointer, bits_type, integers, pointer, scratch, shift

# An output this large leaves the cache anyway. Streaming it took 64 MB from 3.6 ms to 1.9 on one thread.
_STREAM_BYTES = 32 * 2**20
_TWO_BLOCKS = 2 * BLOCK


@helper
def _partial_block(out: Pointer, packed: tuple[Any, ...], low: int, high: int) -> None:
    values, indices, starts, background = packed
    if low < high:
        for position in range(low, high):
            out[position] = background
        for slot in range(starts[low // BLOCK], starts[low // BLOCK + 1]):
            if low <= indices[slot] < high:
                out[indices[slot]] = values[slot]


@helper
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


@helper
def _streamed_blocks(out: Pointer, packed: tuple[Any, ...], first: int, last: int) -> None:
    """Build each block in one of two small buffers while writing the other out past the cache."""
    values, indices, starts, background = packed
    buffers, line = scratch(out, _TWO_BLOCKS), line_length(out)
    for position in range(0, _TWO_BLOCKS, line):
        fill_line(buffers, position, background)
    for block in range(first, last + 1):
        slot, end = (starts[block], starts[block + 1]) if block < last else (0, 0)
        building = shift(buffers, (block % 2 - block) * BLOCK)
        built = shift(buffers, ((block + 1) % 2 - block + 1) * BLOCK)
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


@kernel
def _scatter(value: type, index: type) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        values_at, indices_at, starts_at, out_at, nnz, start, stop, streaming = integers(arguments_at, 8)
        values, out = pointer(values_at, value), pointer(out_at, value)
        packed = values, pointer(indices_at, index), pointer(starts_at, index), values[nnz]
        first_whole = (start + BLOCK - 1) // BLOCK
        whole = max(stop // BLOCK - first_whole, 0)
        first, last = first_whole + whole * part // parts, first_whole + whole * (part + 1) // parts
        if streaming:
            _streamed_blocks(out, packed, first, last)
        else:
            _cached_blocks(out, packed, first, last)
        if part == 0:
            _partial_block(out, packed, start, min(first_whole * BLOCK, stop))
            _partial_block(out, packed, (first_whole + whole) * BLOCK, stop)

    return run


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    indices, starts, length = positions.indices, positions.block_starts(), out.numel()
    out_at = out.data_ptr() - start * out.element_size()  # Where position 0 would be.
    streaming = out.nbytes >= _STREAM_BYTES and out_at % LINE_BYTES == 0
    addresses = values.data_ptr(), indices.data_ptr(), starts.data_ptr(), out_at
    compiled = _scatter(bits_type(values), bits_type(indices))
    launch(compiled, thread_count(length), *addresses, positions.nnz, start, start + length, streaming)
