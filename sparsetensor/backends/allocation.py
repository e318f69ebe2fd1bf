"""Memory for large temporaries."""

import numpy as np
import torch

# From here up, glibc maps fresh pages for every allocation. NumPy asks for huge ones, which took a
# 64 MB scatter from 30 ms to 4.4 ms.
_HUGE_BYTES = 32 * 2**20


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised flat tensor, aligned to a cache line."""
    nbytes = numel * dtype.itemsize
    if nbytes < _HUGE_BYTES or device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    memory = np.empty(nbytes + 64, np.uint8)
    aligned = -memory.ctypes.data % 64
    return torch.from_numpy(memory[aligned : aligned + nbytes]).view(dtype)
