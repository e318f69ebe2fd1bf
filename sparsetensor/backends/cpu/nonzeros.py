"""Converting between a dense integer vector and its nonzeros plus a bitmask, for pipeline messages.

NumPy marks and counts the nonzeros. The usual gather and scatter kernels then move them.
"""

import numpy as np
import torch

from ..positions import count_blocks
from .gather import gather_by
from .scatter import scatter_by
from .spans import Mask


def mark(dense: torch.Tensor, bitmask: torch.Tensor) -> None:
    marks = np.packbits(np.from_dlpack(dense) != 0, bitorder="little")
    bitmask.zero_()[: len(marks)] = torch.from_numpy(marks)


def count(bitmask: torch.Tensor, counts: torch.Tensor) -> None:
    counts.copy_(count_blocks(bitmask))


def compress(dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> None:
    gather_by(_mask(bitmask, starts, values), dense, values)


def expand(values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor) -> None:
    scatter_by(_mask(bitmask, starts, values), values, dense, start=0)


def _mask(bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> Mask:
    return Mask(
        is_bitmask=True,
        code_at=bitmask.data_ptr(),
        block_starts_at=starts.data_ptr(),
        index_bytes=starts.itemsize,
        nnz=values.numel(),
    )
