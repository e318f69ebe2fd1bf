"""Telling a pruned weight from one that merely has zeros."""

import torch

from ..tensor import SparseTensor
from ..tensor.checks import DTYPES
from ..tensor.encodings import bitmask_of_nonzeros
from ..tensor.geometry import format_strides
from ..tensor.pattern import Pattern
from ..tensor.subclass import pack

# Rounding to 16 bits leaves a trained matrix with a few exact zeros, far fewer than this.
_MIN_ZERO_FRACTION = 0.001


def looks_pruned(weight: torch.Tensor, padding_row: int | None = None) -> bool:
    """Return whether the weight has enough zeros to have been pruned.

    Biases, norms and all-zero matrices, such as LoRA's, never count: they start at zero and must be free to
    train. Neither do the zeros of an embedding's `padding_row`. Of a packed weight, only kept zeros count.
    """
    if weight.dim() < 2 or weight.dtype not in DTYPES or weight.layout != torch.strided:
        return False
    stored = weight.detach().values() if isinstance(weight, SparseTensor) else weight
    nonzeros = int(stored.count_nonzero())
    zeros = stored.numel() - nonzeros
    if padding_row is not None and not isinstance(weight, SparseTensor):
        zeros -= int((weight[padding_row] == 0).sum())
    return nonzeros > 0 and zeros >= _MIN_ZERO_FRACTION * weight.numel()


def packed_if_smaller(weight: torch.Tensor, dtype: torch.dtype, padding_row: int | None) -> torch.Tensor:
    """Return a CPU weight packed to its nonzeros if that takes fewer bytes in `dtype`, or else dense.

    As in `looks_pruned`, vectors and all-zero matrices stay dense, and `padding_row`'s zeros do not count.
    """
    if weight.dim() < 2 or weight.dtype not in DTYPES or dtype not in DTYPES:
        return weight
    weight, numel = weight.contiguous(), weight.numel()
    pattern = Pattern.from_bitmask(bitmask_of_nonzeros(weight.view(-1)), numel)
    zeros = numel - pattern.nnz - (0 if padding_row is None else int((weight[padding_row] == 0).sum()))
    if pattern.nnz == 0 or zeros * dtype.itemsize <= pattern.code.nbytes:
        return weight
    return pack(weight, pattern, format_strides(weight.shape, torch.contiguous_format))
