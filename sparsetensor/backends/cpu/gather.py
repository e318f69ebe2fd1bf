"""Copying the kept entries of a dense buffer into packed values."""

from typing import NamedTuple

import torch

from ..positions import BLOCK, Positions
from .compiling import KernelBody, kernel
from .launch import launch, thread_count
from .memory import pointer, read_fields
from .scatter import element_types
from .spans import Mask, gather_span, kernel_mask, slot_at


class _Arguments(NamedTuple):
    dense_at: int
    values_at: int
    numel: int
    has_background: int


@kernel
def _gather_kernel(source: type, value: type) -> KernelBody:
    """`values[n] = dense[position n]`, and `values[nnz] = 0` if there is a slot for the background.

    `dense` has the shape (numel,) and the type `source`. `values` has the shape (nnz + 1,) or (nnz,), and the
    type `value`. Each thread handles a range of blocks.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = read_fields(arguments_at, Mask)
        arguments = read_fields(arguments_at + 8 * len(mask), _Arguments)
        dense, values = pointer(arguments.dense_at, source), pointer(arguments.values_at, value)
        numel = arguments.numel
        blocks = (numel + BLOCK - 1) // BLOCK
        low, high = blocks * part // parts * BLOCK, min(blocks * (part + 1) // parts * BLOCK, numel)
        if low < high:
            end = slot_at(mask, high) if high < numel else mask.nnz
            gather_span(mask, low, high, slot_at(mask, low), end, dense, values)
        if part == 0 and arguments.has_background:
            values[mask.nnz] = 0

    return run


def gather_by(mask: Mask, dense: torch.Tensor, values: torch.Tensor) -> None:
    """Gather by a `Mask`. `values` may lack the background's slot, as it does in a pipeline message."""
    types = element_types(dense.dtype, values.dtype)
    if types is None:
        return gather_by(mask, dense.to(values.dtype), values)
    numel = dense.numel()
    threads = thread_count(numel // 2 if mask.is_bitmask else mask.nnz)
    arguments = _Arguments(
        dense_at=dense.data_ptr(),
        values_at=values.data_ptr(),
        numel=numel,
        has_background=values.numel() > mask.nnz,
    )
    launch(_gather_kernel(*types), mask + arguments, threads=threads)


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    gather_by(kernel_mask(positions), dense, values)
