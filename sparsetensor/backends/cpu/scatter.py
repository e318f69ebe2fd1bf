"""Packed values to a dense buffer, a block at a time so that the values land in the L1 cache."""

from typing import NamedTuple

import torch

from ..positions import BLOCK, Positions
from .floats import STORED_AS
from .launch import Part, kernel, launch, thread_count
from .memory import bits_type, named, pointer, scratch, shift
from .spans import Mask, mask_of, scatter_span, slot_at
from .streaming import LINE_BYTES, finish_streaming, line_length, stream_line

# An output this large leaves the cache anyway. Streaming it took 64 MB from 3.6 ms to 1.9 on one thread.
_STREAM_BYTES = 32 * 2**20


class _Arguments(NamedTuple):
    values_at: int
    has_background: int
    # Where position 0 would be.
    out_at: int
    start: int
    stop: int
    streaming: int


@kernel
def _scatter(value: type, target: type) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = named(arguments_at, Mask)
        given = named(arguments_at + 8 * len(mask), _Arguments)
        values, out = pointer(given.values_at, value), pointer(given.out_at, target)
        background = values[mask.nnz] if given.has_background else value(0)
        first_block = given.start // BLOCK
        blocks, buffer = (given.stop + BLOCK - 1) // BLOCK - first_block, scratch(out, BLOCK)
        first, last = first_block + blocks * part // parts, first_block + blocks * (part + 1) // parts
        slot = slot_at(mask, max(first * BLOCK, given.start))
        for block in range(first, last):
            low, high = max(block * BLOCK, given.start), min((block + 1) * BLOCK, given.stop)
            streaming = given.streaming and high - low == BLOCK
            built = shift(buffer, -low) if streaming else out
            slot = scatter_span(mask, low, high, slot, values, built, background, False)
            if streaming:
                for position in range(low, high, line_length(out)):
                    stream_line(out, built, position)
        if given.streaming:
            finish_streaming()

    return run


def element_types(source: torch.Tensor, target: torch.Tensor) -> tuple[type, type] | None:
    """How a kernel that moves entries names the two sides. None if it cannot convert between them."""
    if source.dtype is target.dtype:
        return bits_type(source), bits_type(target)
    if (
        source.dtype in STORED_AS
        and target.dtype in STORED_AS
        and torch.float64 not in (source.dtype, target.dtype)
    ):
        return STORED_AS[source.dtype], STORED_AS[target.dtype]
    return None


def scatter_by(mask: Mask, values: torch.Tensor, out: torch.Tensor, start: int) -> None:
    """If `values` has no background, the pruned entries are zero."""
    types = element_types(values, out)
    if types is None:
        return scatter_by(mask, values.to(out.dtype), out, start)
    length, out_at = out.numel(), out.data_ptr() - start * out.itemsize
    streaming = out.nbytes >= _STREAM_BYTES and out_at % LINE_BYTES == 0
    given = _Arguments(values.data_ptr(), values.numel() > mask.nnz, out_at, start, start + length, streaming)
    launch(_scatter(*types), thread_count(length), *mask, *given)


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    scatter_by(mask_of(positions), values, out, start)
