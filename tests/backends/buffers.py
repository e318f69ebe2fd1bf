"""Masks in either encoding, and memory that shows a kernel's stray reads and writes."""

import ctypes
import mmap
import sys

import numpy as np
import torch
from hypothesis import strategies as s

from sparsetensor.backends import Matrix, Positions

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


def random_matrix(rows, columns, density, dtypes, start=0, encoding="bitmask", device="cpu"):
    """Return a `Matrix`, its dense form in the operands' dtype, and its mask.

    Its buffer has other kept entries before and after it.
    """
    stored, operand = dtypes
    if density == "uneven":
        density = (torch.rand(rows, 1) * torch.rand(1, columns)).square().mul(3) * (torch.rand(rows, 1) < 0.7)
    mask = torch.rand(rows, columns) < density
    kept = torch.cat([torch.rand(start) < 0.5, mask.flatten(), torch.rand(start) < 0.5])
    buffer = (torch.randn(len(kept), dtype=operand) * kept).to(stored)
    values = at_the_edge(torch.cat([buffer[kept], buffer.new_zeros(1)]).to(device))
    matrix = Matrix(encoded(kept, encoding, device), values, start, rows, columns)
    return matrix, buffer[start : start + rows * columns].view(rows, columns).to(operand), mask


def guarded(*shape, dtype, device="cpu"):
    """Return a tensor of NaN, and a check that nothing was written on either side of it."""
    memory = torch.full((torch.Size(shape).numel() + 200,), torch.nan, dtype=dtype, device=device)
    return memory[100:-100].view(shape), lambda: memory[:100].isnan().all() and memory[-100:].isnan().all()
