"""Masks in either encoding, and memory that shows a kernel's stray reads and writes."""

import ctypes
import mmap
import sys

import numpy as np
import torch
from hypothesis import strategies as s

from sparsetensor.backends import Positions

ENCODINGS = ["bitmask", torch.int32, torch.int64]
encodings = s.sampled_from(["bitmask", *ENCODINGS])


def at_the_edge(tensor):
    """Return a copy that ends where its memory does, so that reading past it crashes."""
    if not tensor.is_cpu or sys.platform == "win32" or tensor.numel() == 0:
        return tensor
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def encoded(kept, encoding, device="cpu"):
    """Encode a flat bool tensor as a "bitmask", or as indices of a dtype, even if the other is smaller."""
    if encoding == "bitmask":
        bitmask = torch.from_numpy(np.packbits(kept.numpy(), bitorder="little"))
        code = Positions.of_bitmask(bitmask, len(kept)).code
    else:
        code = kept.nonzero().view(-1).to(encoding)
    return Positions(
        at_the_edge(code.to(device)), len(kept), int(kept.sum()), is_bitmask=encoding == "bitmask"
    )


def far_bitmask(indices, numel, device="cpu"):
    """Return a bitmask of billions of entries, of which only the pages with a set bit are ever touched."""
    words, dtype = (numel + 63) // 64, torch.int32 if numel < 2**31 else torch.int64
    starts = torch.searchsorted(indices, torch.arange(0, numel + 4096, 4096)).to(dtype)
    code = np.zeros(8 * words + starts.nbytes, np.uint8)
    np.bitwise_or.at(code, indices.numpy() // 8, (1 << indices % 8).byte().numpy())
    code[8 * words :] = starts.numpy().view(np.uint8)
    return Positions(torch.from_numpy(code).view(dtype).to(device), numel, len(indices), is_bitmask=True)
