"""Copying packed values into a dense buffer, one block at a time so that the writes hit the L1 cache."""

from functools import cache
from typing import NamedTuple

import torch

from ..positions import BLOCK, Positions
from .floats import STORED_AS
from .launch import KernelBody, kernel, launch, thread_count
from .memory import bits_type, pointer, read_fields, scratch, shift
from .spans import Mask, kernel_mask, scatter_span, slot_at
from .streaming import LINE_BYTES, finish_streaming, line_length, stream_line

# An output this large does not fit in the cache, so it is written with non-temporal stores. That cut the time
# for 64 MB on one thread from 3.6 ms to 1.9 ms.
_STREAM_BYTES = 32 * 2**20


class _Arguments(NamedTuple):
    values_at: int
    has_background: int
    # The address that position 0 of the buffer would have.
    out_at: int
    start: int
    stop: int
    streaming: int


@kernel
def _scatter_kernel(value: type, target: type) -> KernelBody:
    """`out[p - start] = values[slot of p] if p is kept else background`, for p from `start` to `stop`.

    `values` has the shape (nnz + 1,) or (nnz,), and the type `value`. `out` has the shape (stop - start,) and
    the type `target`. Each thread handles a range of blocks.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = read_fields(arguments_at, Mask)
        arguments = read_fields(arguments_at + 8 * len(mask), _Arguments)
        values, out = pointer(arguments.values_at, value), pointer(arguments.out_at, target)
        background = values[mask.nnz] if arguments.has_background else value(0)
        first_block = arguments.start // BLOCK
        blocks, buffer = (arguments.stop + BLOCK - 1) // BLOCK - first_block, scratch(out, BLOCK)
        first, last = first_block + blocks * part // parts, first_block + blocks * (part + 1) // parts
        slot = slot_at(mask, max(first * BLOCK, arguments.start))
        for block in range(first, last):
            low, high = max(block * BLOCK, arguments.start), min((block + 1) * BLOCK, arguments.stop)
            streaming = arguments.streaming and high - low == BLOCK
            built = shift(buffer, -low) if streaming else out
            slot = scatter_span(mask, low, high, slot, values, built, background)
            if streaming:
                for position in range(low, high, line_length(out)):
                    stream_line(out, built, position)
        if arguments.streaming:
            finish_streaming()

    return run


@cache
def element_types(source: torch.dtype, target: torch.dtype) -> tuple[type, type] | None:
    """Return the types for a kernel that moves entries between two dtypes, or None if it cannot convert."""
    if source is target:
        return bits_type(source), bits_type(target)
    if source in STORED_AS and target in STORED_AS and torch.float64 not in (source, target):
        return STORED_AS[source], STORED_AS[target]
    return None


def scatter_by(mask: Mask, values: torch.Tensor, out: torch.Tensor, start: int) -> None:
    """Scatter by a `Mask`. If `values` has no slot for the background, the pruned entries are zero."""
    types = element_types(values.dtype, out.dtype)
    if types is None:
        return scatter_by(mask, values.to(out.dtype), out, start)
    length, out_at = out.numel(), out.data_ptr() - start * out.itemsize
    streaming = out.nbytes >= _STREAM_BYTES and out_at % LINE_BYTES == 0
    arguments = _Arguments(
        values_at=values.data_ptr(),
        has_background=values.numel() > mask.nnz,
        out_at=out_at,
        start=start,
        stop=start + length,
        streaming=streaming,
    )
    launch(_scatter_kernel(*types), mask + arguments, threads=thread_count(length))


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    scatter_by(kernel_mask(positions), values, out, start)
