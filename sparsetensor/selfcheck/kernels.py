"""Test cases for each function of `Backend`, compared with plain torch on the CPU.

Every output is prefilled with a poison value, and has a margin of that value on both sides. This reveals
entries that a kernel fails to write, and writes out of bounds. Lengths are odd, so that they end in the
middle of a block, a word and a vector.
"""

from collections.abc import Iterator
from enum import StrEnum
from functools import partial

import torch
import torch.nn.functional as F

from ..backends import Candidates, Positions, backend_for
from ..backends.interface import bits
from ..backends.positions import BLOCK, bitmask_bytes
from .cases import CALLS, DTYPES, Case, WrongNumber, expect
from .target import Target

_POISON = 77


class Encoding(StrEnum):
    """The two forms of a mask."""

    BITMASK = "bitmask"
    INDICES = "indices"


class _Output:
    """An output vector for a kernel, filled with the poison value and surrounded by margins of it."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self._memory = torch.full((BLOCK + length + BLOCK,), _POISON, dtype=dtype, device=device)
        self.tensor = self._memory[BLOCK:-BLOCK]

    def expect_margins(self) -> None:
        if (self._memory[:BLOCK] != _POISON).any() or (self._memory[-BLOCK:] != _POISON).any():
            raise WrongNumber("it wrote outside its output")

    def expect(self, expected: torch.Tensor) -> None:
        """Compare exactly or, if `expected` has another dtype, to one unit in the last place."""
        self.expect_margins()
        converted = expected.dtype != self.tensor.dtype
        tolerance = torch.finfo(self.tensor.dtype).eps * expected.abs() if converted else None
        expect("the output", self.tensor, expected, tolerance)


def _mask(target: Target) -> torch.Tensor:
    """Return a mask with a full block, an empty block, and others that grow from nearly empty to nearly full.

    The mask is long enough for two CPU threads to share the work. Triton's interpreter is slow, so it gets a
    shorter mask.
    """
    length = (4 if target.interpreted else 33) * BLOCK + 1235
    kept = torch.rand(length) < torch.linspace(0, 1, length)
    kept[BLOCK : 2 * BLOCK], kept[2 * BLOCK : 3 * BLOCK] = True, False
    kept[0] = kept[-1] = True
    return kept


def _bitmask(kept: torch.Tensor) -> torch.Tensor:
    flags = F.pad(kept.long(), (0, 8 * bitmask_bytes(len(kept)) - len(kept)))
    return (flags.view(-1, 8) << torch.arange(8)).sum(1).to(torch.uint8)


def _block_counts(kept: torch.Tensor) -> torch.Tensor:
    return torch.stack([block.sum() for block in kept.split(BLOCK)])


def _block_starts(kept: torch.Tensor) -> torch.Tensor:
    counts = _block_counts(kept)
    return counts.cumsum(0) - counts


def _positions(kept: torch.Tensor, encoding: Encoding, device: torch.device) -> Positions:
    """Encode a mask as asked, even where the other encoding is smaller."""
    is_bitmask = encoding is Encoding.BITMASK
    code = Positions.of_bitmask(_bitmask(kept), len(kept)).code if is_bitmask else kept.nonzero()[:, 0].int()
    return Positions(code.to(device), len(kept), int(kept.sum()), is_bitmask=is_bitmask)


def _scatter(
    target: Target, dtype: torch.dtype, *, encoding: Encoding, stored: torch.dtype | None = None
) -> None:
    """Scatter part of a buffer with a nonzero background. The values have the dtype `stored`, if given."""
    device, kept = target.device, _mask(target)
    positions, start, stop = _positions(kept, encoding, device), 37, len(kept) - 5
    for values in torch.randn(CALLS, positions.nnz + 1, dtype=stored or dtype):
        dense = values[-1].repeat(len(kept)).masked_scatter(kept, values[:-1])
        out = _Output(stop - start, dtype, device)
        backend_for(device).scatter(values.to(device, copy=True), positions, out.tensor, start)
        out.expect(dense[start:stop])


def _gather(
    target: Target, dtype: torch.dtype, *, encoding: Encoding, stored: torch.dtype | None = None
) -> None:
    device, kept = target.device, _mask(target)
    positions = _positions(kept, encoding, device)
    for dense in torch.randn(CALLS, len(kept), dtype=dtype):
        out = _Output(positions.nnz + 1, stored or dtype, device)
        backend_for(device).gather(dense.to(device, copy=True), positions, out.tensor)
        out.expect(F.pad(dense[kept], (0, 1)).to(stored or dtype))


def _threshold_select(target: Target, dtype: torch.dtype) -> None:
    """Select among multiples of 0.5, whose sums are exact. There are more ties than slots for ties."""
    device, wide, length = target.device, torch.promote_types(dtype, torch.float32), len(_mask(target))
    gradient, old = (torch.randint(-8, 9, (length,)).to(one) for one in (dtype, wide))
    gradient[5], gradient[-1] = torch.inf, torch.nan
    keep, gain, threshold, tie_slots = 0.5, 2.0, 17.0, 9
    total = old * keep + gradient.nan_to_num(0, 0, 0).to(wide) * gain
    above, tied = total.abs() > threshold, total.abs() == threshold
    room = int(above.sum())
    residual, counts = _Output(length, wide, device), _Output(3, torch.int64, device)
    values, indices = (_Output(room + tie_slots, one, device) for one in (wide, torch.int64))
    found = Candidates(values.tensor.zero_(), indices.tensor.zero_(), counts.tensor.zero_(), tie_slots)
    factors = torch.tensor([keep, gain, threshold], dtype=wide, device=device)
    backend_for(device).threshold_select(gradient.to(device), residual.tensor.copy_(old), factors, found)

    residual.expect(total)
    chosen = torch.cat([above.nonzero(), tied.nonzero()[:tie_slots]])[:, 0]
    indices.expect(chosen)
    values.expect(total[chosen])
    counts.expect_margins()
    # Ties need only be counted until their slots are full.
    counted = found.counts.cpu().minimum(torch.tensor([length, tie_slots, length]))
    expect("the counts", counted, torch.tensor([room, tie_slots, 2]))


def _nonzeros(target: Target, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a mask, and an integer view of a vector that is zero exactly at the pruned entries."""
    kept = _mask(target)
    return kept, bits((torch.rand(len(kept)) + 1).where(kept, 0).to(dtype))


def _mark(target: Target, dtype: torch.dtype) -> None:
    device, (kept, dense) = target.device, _nonzeros(target, dtype)
    out = _Output(bitmask_bytes(len(kept)), torch.uint8, device)
    backend_for(device).mark(dense.to(device), out.tensor)
    out.expect(_bitmask(kept))


def _count(target: Target, dtype: torch.dtype) -> None:
    device, kept = target.device, _mask(target)
    out = _Output(len(_block_counts(kept)), torch.int64, device)
    backend_for(device).count(_bitmask(kept).to(device), out.tensor)
    out.expect(_block_counts(kept))


def _compress(target: Target, dtype: torch.dtype) -> None:
    device, (kept, dense) = target.device, _nonzeros(target, dtype)
    bitmask, starts = _bitmask(kept).to(device), _block_starts(kept).to(device)
    out = _Output(int(kept.sum()), dense.dtype, device)
    backend_for(device).compress(dense.to(device), bitmask, starts, out.tensor)
    out.expect(dense[kept])


def _expand(target: Target, dtype: torch.dtype) -> None:
    device, (kept, dense) = target.device, _nonzeros(target, dtype)
    bitmask, starts = _bitmask(kept).to(device), _block_starts(kept).to(device)
    out = _Output(len(kept), dense.dtype, device)
    backend_for(device).expand(dense[kept].to(device), bitmask, starts, out.tensor)
    out.expect(dense)


def cases() -> Iterator[Case]:
    for name, run in (("scatter", _scatter), ("gather", _gather)):
        for encoding in Encoding:
            yield Case(name, encoding.value, DTYPES, partial(run, encoding=encoding))
            under_autocast = partial(run, encoding=encoding, stored=torch.float32)
            yield Case(name, f"{encoding}, float32 values", [torch.bfloat16], under_autocast)
    yield Case("threshold_select", "", DTYPES, _threshold_select)
    yield Case("mark", "", DTYPES, _mark)
    yield Case("count", "", DTYPES, _count)
    yield Case("compress", "", DTYPES, _compress)
    yield Case("expand", "", DTYPES, _expand)
