"""The "torch" backend, in plain torch ops: the reference for the other backends, and their fallback.

It runs on any device, and implements `Backend`, which documents each function.
"""

from collections.abc import Iterator

import torch

from .interface import Candidates
from .positions import BLOCK, PIECE, Positions


def _pieces(positions: Positions, start: int, stop: int) -> Iterator[tuple[slice, torch.Tensor]]:
    """Walk entries `start` to `stop` of a bitmask in pieces, without waiting for the device.

    Yields each piece's slice, relative to `start`, and the slot of each of its entries. A pruned entry gets
    the background's slot.
    """
    for first in range(start - start % BLOCK, stop, PIECE):
        low, high = max(first, start), min(first + PIECE, stop)
        flags = _flags(positions.bitmask[first // 8 : (high + 7) // 8])
        slots = flags.cumsum(0, dtype=positions.code.dtype).add_(positions.block_starts[first // BLOCK] - 1)
        yield slice(low - start, high - start), slots.where(flags, positions.nnz)[low - first : high - first]


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    if out.is_meta:
        return
    out = out.as_strided((out.numel(),), (1,))
    if positions.is_bitmask:
        for piece, slots in _pieces(positions, start, start + len(out)):
            out[piece] = values.index_select(0, slots)
        return
    indices, kept = positions.code, values[:-1]
    if out.numel() != positions.numel:
        slots_here = slice(positions.slot_at(start), positions.slot_at(start + len(out)))
        indices, kept = indices[slots_here] - start, kept[slots_here]
    out.copy_(values[-1])
    out.index_put_((indices,), kept.to(out.dtype))


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    if positions.is_bitmask:
        for piece, slots in _pieces(positions, 0, len(dense)):
            values.index_put_((slots,), dense[piece].to(values.dtype))
    else:
        values[:-1] = dense.index_select(0, positions.code)
    values[-1:].zero_()


def threshold_select(
    gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
) -> None:
    keep, gain, threshold = factors
    total = residual.mul_(keep) + gradient.to(residual.dtype) * gain
    finite = total.isfinite()
    size = residual.copy_(total.where(finite, residual)).abs()
    above, tied = size > threshold, (size == threshold) & (size > 0)
    found.counts.copy_(torch.stack([above.sum(), tied.sum(), (~finite).sum()]))
    boundary = len(found.values) - found.tie_slots
    for chosen, first, room in ((above, 0, boundary), (tied, boundary, found.tie_slots)):
        positions = chosen.nonzero_static(size=room).view(-1)  # Pads with -1, and does not synchronise.
        indices = found.indices[first : first + room].copy_(positions.clamp(min=0))
        found.values[first : first + room] = residual[indices].where(positions >= 0, 0)


def _flags(bitmask: torch.Tensor) -> torch.Tensor:
    """Unpack a bitmask's bytes into a bool for each bit."""
    return (bitmask[:, None] >> torch.arange(8, dtype=torch.uint8, device=bitmask.device) & 1).view(-1).bool()


def mark(dense: torch.Tensor, bitmask: torch.Tensor) -> None:
    flags = torch.nn.functional.pad((dense != 0).byte(), (0, 8 * len(bitmask) - len(dense)))
    bitmask.copy_((flags.view(-1, 8) << torch.arange(8, dtype=torch.uint8, device=dense.device)).sum(1))


def count(bitmask: torch.Tensor, counts: torch.Tensor) -> None:
    flags = torch.nn.functional.pad(_flags(bitmask), (0, BLOCK * len(counts) - 8 * len(bitmask)))
    counts.copy_(flags.view(-1, BLOCK).sum(1))


def compress(dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> None:
    values.copy_(dense[_flags(bitmask)[: len(dense)]])


def expand(values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor) -> None:
    dense.zero_().masked_scatter_(_flags(bitmask)[: len(dense)], values)
