"""A flat tensor of integers as a bitmask and its nonzeros, where that is smaller."""

from functools import lru_cache

import torch

from ...backends import backend_for
from ...backends.positions import BLOCK, bitmask_bytes
from .envelopes import require

# A smaller tensor fits one jumbo packet as it is.
_FEWEST_BYTES = 8192
_PROBES = 512


def compress(words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The bitmask and the nonzeros. None if they would not be smaller, which a sample usually shows."""
    if words.nbytes < _FEWEST_BYTES:
        return None
    zeros = _PROBES - int(words.index_select(0, _probes(len(words), words.device)).count_nonzero())
    # Packing pays from one zero in 8 * itemsize entries. A sample with half as many earns the exact count.
    if zeros * 16 * words.itemsize < _PROBES:
        return None
    bitmask, kernels = (
        words.new_empty(bitmask_bytes(len(words)), dtype=torch.uint8),
        backend_for(words.device),
    )
    kernels.mark(words, bitmask)
    starts, nnz = _starts(bitmask, len(words))
    if bitmask.nbytes + nnz * words.itemsize >= words.nbytes:
        return None
    values = words.new_empty(nnz)
    kernels.compress(words, bitmask, starts, values)
    return bitmask, values


def expand(bitmask: torch.Tensor, values: torch.Tensor, words: torch.Tensor) -> None:
    """Fill `words`. The bitmask is on the host, where it is checked first: the kernels trust it."""
    starts, nnz = _starts(bitmask, len(words))
    beyond = int.from_bytes(bitmask[-8:].numpy().tobytes(), "little") >> (len(words) % 64 or 64)
    require(nnz == len(values) and not beyond, "its bitmask does not fit its values")
    bitmask, starts = (tensor.to(words.device, non_blocking=True) for tensor in (bitmask, starts))
    backend_for(words.device).expand(values, bitmask, starts, words)


def _starts(bitmask: torch.Tensor, length: int) -> tuple[torch.Tensor, int]:
    counts = bitmask.new_empty(-(-length // BLOCK), dtype=torch.int64)
    backend_for(bitmask.device).count(bitmask, counts)
    ends = counts.cumsum(0)
    return ends - counts, int(ends[-1])


@lru_cache(64)
def _probes(length: int, device: torch.device) -> torch.Tensor:
    """Random, since any stride could fall in step with a column of zeros."""
    return torch.randint(length, (_PROBES,), generator=torch.Generator().manual_seed(0), device="cpu").to(
        device
    )
