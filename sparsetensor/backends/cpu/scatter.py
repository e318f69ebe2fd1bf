"""Copying packed values into a dense buffer, one block at a time so that the writes hit the L1 cache."""

from functools import cache
from typing import NamedTuple

import torch

from ..positions import BLOCK, Positions
from .compiling import KernelBody, kernel
from .floats import STORED_AS
from .launch import launch, thread_count
from .memory import bits_type, pointer, read_fields
from .spans import Mask, kernel_mask, scatter_span, slot_at


class _Arguments(NamedTuple):
    values_at: int
    has_background: int
    # The address that position 0 of the buffer would have.
    out_at: int
    start: int
    stop: int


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
        blocks = (arguments.stop + BLOCK - 1) // BLOCK - first_block
        first, last = first_block + blocks * part // parts, first_block + blocks * (part + 1) // parts
        slot = slot_at(mask, max(first * BLOCK, arguments.start))
        for block in range(first, last):
            low, high = max(block * BLOCK, arguments.start), min((block + 1) * BLOCK, arguments.stop)
            slot = scatter_span(mask, low, high, slot, values, out, background)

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
    length = out.numel()
    arguments = _Arguments(
        values_at=values.data_ptr(),
        has_background=values.numel() > mask.nnz,
        out_at=out.data_ptr() - start * out.itemsize,
        start=start,
        stop=start + length,
    )
    launch(_scatter_kernel(*types), mask + arguments, threads=thread_count(length))


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    scatter_by(kernel_mask(positions), values, out, start)
