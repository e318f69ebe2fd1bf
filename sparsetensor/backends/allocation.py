"""Memory for large temporaries."""

import ctypes
import platform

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
    if numel * dtype.itemsize < _HUGE_BYTES or device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    return _from_numpy(numel, dtype)


def temporary(like: torch.Tensor, shape: tuple[int, int], stride: tuple[int, int]) -> torch.Tensor:
    """Return an uninitialised matrix with the dtype and device of `like`, which is freed at once.

    No user may see it, since its storage cannot always be resized. The strides must leave no gaps.
    """
    if like.is_cpu and (numel := shape[0] * shape[1]) * like.itemsize >= _REUSED_BYTES:
        return _from_numpy(numel, like.dtype).as_strided(shape, stride)
    return like.new_empty_strided(shape, stride)


def give_back_freed_memory() -> None:
    """Have glibc return its heap's free pages to the system.

    It keeps those below any block in use. Work that leaves a few results among many temporaries, again and
    again, would so raise the peak with each round.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _from_numpy(numel: int, dtype: torch.dtype) -> torch.Tensor:
    nbytes = numel * dtype.itemsize
    memory = np.empty(nbytes + 64, np.uint8)
    aligned = -memory.ctypes.data % 64
    return torch.from_numpy(memory[aligned : aligned + nbytes]).view(dtype)
