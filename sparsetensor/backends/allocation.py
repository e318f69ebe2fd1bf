"""Memory for large temporaries."""

import numpy as np
import torch

# From here up, glibc maps fresh pages for every allocation. NumPy asks for huge ones, which took a
# 64 MB scatter from 30 ms to 4.4 ms.
_HUGE_BYTES = 32 * 2**20
# glibc often cannot give a freed block to the next aligned request of that size, and torch's requests are
# aligned. So the heap grows, and its new pages fault. NumPy makes plain requests.
_REUSED_BYTES = 2**20


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialised flat tensor, aligned to a cache line."""
    return _empty(numel, dtype, device, by_numpy_from=_HUGE_BYTES)


def temporary(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `allocate`, return a flat tensor, but for one that is freed at once and that no user sees.

    Its storage cannot always be resized.
    """
    return _empty(numel, dtype, device, by_numpy_from=_REUSED_BYTES)


def _empty(numel: int, dtype: torch.dtype, device: torch.device, *, by_numpy_from: int) -> torch.Tensor:
    """Take the memory from NumPy if it is on the CPU and at least `by_numpy_from` bytes, else from torch."""
    nbytes = numel * dtype.itemsize
    if nbytes < by_numpy_from or device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    memory = np.empty(nbytes + 64, np.uint8)
    aligned = -memory.ctypes.data % 64
    return torch.from_numpy(memory[aligned : aligned + nbytes]).view(dtype)
