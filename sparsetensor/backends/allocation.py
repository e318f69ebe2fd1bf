"""Allocating large CPU tensors with few page faults, which can take longer than the kernel itself."""

import ctypes
import mmap
import platform

import numpy as np
import torch

# From this size up, glibc maps fresh pages for every allocation. Huge pages cut the time of a 64 MB scatter
# from 30 ms to 4.4 ms.
_HUGE_BYTES = 32 * 2**20
# From this size up, temporaries come from NumPy. torch requests aligned memory, and glibc often cannot reuse
# a freed block for the next aligned request of the same size. The heap then grows, and its new pages fault.
# NumPy's requests are not aligned.
_REUSED_BYTES = 2**20


def with_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask Linux for huge pages behind a large CPU tensor that nothing has written to yet, and return it."""
    if fresh.nbytes >= _HUGE_BYTES and fresh.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        first_page = ctypes.c_void_p(fresh.data_ptr() & -mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(first_page, ctypes.c_size_t(fresh.nbytes), mmap.MADV_HUGEPAGE)
    return fresh


def temporary(like: torch.Tensor, shape: tuple[int, int], stride: tuple[int, int]) -> torch.Tensor:
    """Return an uninitialised matrix with the dtype and device of `like`, for a caller that frees it soon.

    Never return the matrix to a user, because its storage cannot always be resized. The strides must leave no
    gaps.
    """
    if like.is_cpu and (nbytes := shape[0] * shape[1] * like.itemsize) >= _REUSED_BYTES:
        memory = np.empty(nbytes + 64, np.uint8)  # NumPy asks for huge pages itself.
        aligned = -memory.ctypes.data % 64
        return torch.from_numpy(memory[aligned : aligned + nbytes]).view(like.dtype).as_strided(shape, stride)
    return like.new_empty_strided(shape, stride)


def trim_heap() -> None:
    """Make glibc return its heap's free pages to the system.

    glibc keeps the free pages that are below any block in use. Without this call, a loop that leaves a few
    results among many temporaries would raise the peak memory with each iteration.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
