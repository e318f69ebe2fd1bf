"""The "nonzeros" form of the wire format, which leaves the zeros out of a dense tensor.

Activations after a ReLU, for example, are sent as a bitmask and their nonzero entries. The functions here
work on a flat integer view of the tensor.
"""

import torch

from ...backends import backend_for
from ...backends.positions import BLOCK, bitmask_bytes
from .envelopes import require

# A smaller tensor fits into one jumbo packet anyway, so it is not compressed.
_MIN_BYTES = 8192


def compress(words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the bitmask and the nonzeros, or None if they would be no smaller than the tensor."""
    if words.nbytes < _MIN_BYTES:
        return None
    bitmask = words.new_empty(bitmask_bytes(len(words)), dtype=torch.uint8)
    kernels = backend_for(words.device)
    kernels.mark(words, bitmask)
    starts, nnz = _block_starts(bitmask, len(words))
    if bitmask.nbytes + nnz * words.itemsize >= words.nbytes:
        return None
    values = words.new_empty(nnz)
    kernels.compress(words, bitmask, starts, values)
    return bitmask, values


def expand(bitmask: torch.Tensor, values: torch.Tensor, words: torch.Tensor) -> None:
    """Fill `words` from a bitmask and its nonzeros. Raise ValueError if the two do not match.

    The bitmask must be in host memory. It is validated there, because the kernels trust it.
    """
    starts, nnz = _block_starts(bitmask, len(words))
    padding_bits = int.from_bytes(bitmask[-8:].numpy().tobytes(), "little") >> (len(words) % 64 or 64)
    require(nnz == len(values) and not padding_bits, "its bitmask does not fit its values")
    bitmask, starts = (tensor.to(words.device, non_blocking=True) for tensor in (bitmask, starts))
    backend_for(words.device).expand(values, bitmask, starts, words)


def _block_starts(bitmask: torch.Tensor, length: int) -> tuple[torch.Tensor, int]:
    """Return how many bits are set before each block of the bitmask, and how many are set in all."""
    counts = bitmask.new_empty(-(-length // BLOCK), dtype=torch.int64)
    backend_for(bitmask.device).count(bitmask, counts)
    ends = counts.cumsum(0)
    return ends - counts, int(ends[-1])
