"""How a mask is encoded for kernels: the kept positions of a flat buffer, as a bitmask or as indices."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

# A bitmask stores one count per block of this many entries, and one GPU program handles one block. A block of
# fp32 is 16 KB, which is eight 16-byte stores for each thread of four warps.
BLOCK = 4096
# A large mask is processed this many entries at a time, so that temporaries stay small.
PIECE = 1024 * BLOCK

_MAX_TABLES = 4096
_Table = TypeVar("_Table")


def index_dtype(numel: int) -> torch.dtype:
    """Return the dtype of `Positions.code` for a buffer with this many entries."""
    return torch.int32 if numel < 2**31 else torch.int64


def bitmask_bytes(numel: int) -> int:
    """Return the size of a bitmask, which is padded with zeros to whole 64-bit words."""
    return (numel + 63) // 64 * 8


def bitmask_is_smaller(numel: int, nnz: int) -> bool:
    """Return whether a bitmask with its counts is smaller than indices, which holds above about 3.2% kept."""
    return bitmask_bytes(numel) // index_dtype(numel).itemsize + -(-numel // BLOCK) + 1 < nnz


class Positions:
    """The `nnz` kept positions of a flat buffer of `numel` entries. Kernels use them without bounds checks.

    `code` is one vector of integers, in one of two encodings:

    - indices: the positions, strictly ascending;
    - a bitmask: a bit for each entry, lowest bit first, followed by `block_starts`.

    Both encodings have the same dtype, so that the same compiled code works for either. A slot is an index
    into the packed values: the value at the n-th kept position is in slot n.

    `tables` caches whatever is derived from the positions, such as row offsets, prepared launches and product
    plans.
    """

    def __init__(self, code: torch.Tensor, numel: int, nnz: int, *, is_bitmask: bool) -> None:
        self.code, self.numel, self.nnz, self.is_bitmask = code, numel, nnz, is_bitmask
        self.tables: dict[Hashable, Any] = {}
        # The names of the kernels that a CUDA graph has captured with this mask. Replacing such a mask gives
        # a warning.
        self.captured: set[str] = set()

    @staticmethod
    def of_bitmask(bitmask: torch.Tensor, numel: int) -> "Positions":
        """Build positions from a copy of a bitmask's bytes. The bytes are on the CPU, and may be unpadded."""
        dtype, padded = index_dtype(numel), bitmask_bytes(numel)
        code = torch.zeros(padded // dtype.itemsize + -(-numel // BLOCK) + 1, dtype=dtype, device="cpu")
        memory = code.view(torch.uint8)
        memory[: len(bitmask)] = bitmask
        counts = code[padded // dtype.itemsize + 1 :]
        for first in range(0, numel, PIECE):
            piece = memory[first // 8 : min((first + PIECE) // 8, padded)]
            counts[first // BLOCK : (first + PIECE) // BLOCK] = count_blocks(piece)
        counts.cumsum_(0)
        return Positions(code, numel, int(code[-1]), is_bitmask=True)

    @cached_property
    def bitmask(self) -> torch.Tensor:
        """The bitmask's bytes, with their padding. Valid only if `is_bitmask`."""
        return self.code.view(torch.uint8)[: bitmask_bytes(self.numel)]

    @cached_property
    def block_starts(self) -> torch.Tensor:
        """The number of kept positions before each block of BLOCK entries, followed by `nnz`."""
        if self.is_bitmask:
            return self.code[bitmask_bytes(self.numel) // self.code.itemsize :]
        edges = torch.arange(0, self.numel + BLOCK, BLOCK, device=self.code.device).clamp(max=self.numel)
        return torch.searchsorted(self.code, edges.to(self.code.dtype)).to(self.code.dtype)

    def table(self, key: Hashable, build: Callable[[], _Table]) -> _Table:
        """Return the small object cached under `key`, calling `build` to make it on first use.

        The cache may drop the object at any time, so keep a reference while a kernel reads it.
        """
        table = self.tables.get(key)
        if table is None:
            # Bound the cache, in case a caller uses a new slice each time.
            if len(self.tables) >= _MAX_TABLES:
                self.tables = {}
            table = self.tables.setdefault(key, build())
        return table

    def slot_at(self, position: int) -> int:
        """Return how many kept positions precede `position`. An uncached call waits for the device."""

        def count() -> int:
            if not self.is_bitmask:
                return int(torch.searchsorted(self.code, position))
            block, within = divmod(position, BLOCK)
            marks = bytes(self.bitmask[block * BLOCK // 8 : (position + 7) // 8].tolist())
            below = int.from_bytes(marks, "little") & ((1 << within) - 1)
            return int(self.block_starts[block]) + below.bit_count()

        return self.table(("slot", position), count)

    @property
    def nbytes(self) -> int:
        """The size of `code` and of the tables cached for it."""
        cached = [*self.tables.values(), None if self.is_bitmask else vars(self).get("block_starts")]
        return self.code.nbytes + sum(getattr(table, "nbytes", 0) for table in cached)


def count_blocks(bitmask: torch.Tensor) -> torch.Tensor:
    """Count the set bits in each block of a CPU bitmask, by adding neighbouring counts in wider fields."""
    words = np.from_dlpack(bitmask).view(np.uint64)  # `Tensor.numpy` would make the storage unresizable.
    pairs = words - (words >> np.uint64(1) & np.uint64(0x5555555555555555))
    counts = pairs >> np.uint64(2) & np.uint64(0x3333333333333333)
    pairs &= np.uint64(0x3333333333333333)
    counts += pairs
    counts += counts >> np.uint64(4)
    counts &= np.uint64(0x0F0F0F0F0F0F0F0F)
    counts *= np.uint64(0x0101010101010101)
    counts >>= np.uint64(56)
    return torch.from_numpy(np.add.reduceat(counts.view(np.int64), np.arange(0, len(counts), BLOCK // 64)))
