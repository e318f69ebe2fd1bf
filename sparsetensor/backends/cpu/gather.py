"""A dense buffer to packed values."""

import torch

from ..positions import BLOCK, Positions
from .launch import Part, kernel, launch, thread_count
from .memory import integers, named, pointer
from .scatter import element_types
from .spans import Mask, gather_span, mask_of, slot_at


@kernel
def _gather(source: type, value: type) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        mask = named(arguments_at, Mask)
        dense_at, values_at, numel, has_background = integers(arguments_at + 8 * len(mask), 4)
        values, blocks = pointer(values_at, value), (numel + BLOCK - 1) // BLOCK
        low, high = blocks * part // parts * BLOCK, min(blocks * (part + 1) // parts * BLOCK, numel)
        if low < high:
            end = slot_at(mask, high) if high < numel else mask.nnz
            gather_span(mask, low, high, slot_at(mask, low), end, pointer(dense_at, source), values)
        if part == 0 and has_background:
            values[mask.nnz] = 0

    return run


def gather_by(mask: Mask, dense: torch.Tensor, values: torch.Tensor) -> None:
    """`values` need not have a slot for the background."""
    types = element_types(dense, values)
    if types is None:
        return gather_by(mask, dense.to(values.dtype), values)
    numel = dense.numel()
    threads = thread_count(numel // 2 if mask.is_bitmask else mask.nnz)
    launch(
        _gather(*types), threads, *mask, dense.data_ptr(), values.data_ptr(), numel, values.numel() > mask.nnz
    )


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    gather_by(mask_of(positions), dense, values)
