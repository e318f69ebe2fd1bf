"""Allocation of large CPU temporaries through NumPy, whose memory glibc reuses better than torch's."""

import ctypes
import platform

import numpy as np
import torch

# From this size up, glibc maps fresh pages for every allocation. NumPy asks for huge pages, which cut the
# time of a 64 MB scatter from 30 ms to 4.4 ms.
_HUGE_BYTES = 32 * 2**20
# From this size up, temporaries come from NumPy. torch requests aligned memory, and glibc often cannot reuse
# a freed block for the next aligned request of the same size. The heap then grows, and its new pages fault.
# NumPy's requests are not aligned.
_REUSED_BYTES = 2**20


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialised flat tensor, aligned to a cache line."""
    if numel * dtype.itemsize < _HUGE_BYTES or device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    return _from_numpy(numel, dtype)


def temporary(like: torch.Tensor, shape: tuple[int, int], stride: tuple[int, int]) -> torch.Tensor:
    """Return an uninitialised matrix with the dtype and device of `like`, for a caller that frees it soon.

    Never return the matrix to a user, because its storage cannot always be resized. The strides must leave no
    gaps.
    """
    if like.is_cpu and (numel := shape[0] * shape[1]) * like.itemsize >= _REUSED_BYTES:
        return _from_numpy(numel, like.dtype).as_strided(shape, stride)
    return like.new_empty_strided(shape, stride)


def trim_heap() -> None:
    """Make glibc return its heap's free pages to the system.

    glibc keeps the free pages that are below any block in use. Without this call, a loop that leaves a few
    results among many temporaries would raise the peak memory with each iteration.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _from_numpy(numel: int, dtype: torch.dtype) -> torch.Tensor:
    nbytes = numel * dtype.itemsize
    memory = np.empty(nbytes + 64, np.uint8)
    aligned = -memory.ctypes.data % 64
    return torch.from_numpy(memory[aligned : aligned + nbytes]).view(dtype)
