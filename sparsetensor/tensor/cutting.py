"""Slicing and concatenating packed tensors without a dense copy of the whole tensor.

Tensor parallelism uses this to shard a weight and to reassemble it. The tensor is processed in bands of
consecutive rows, and only one band is dense at a time.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F

from ..backends.positions import PIECE
from .geometry import format_strides
from .pattern import Pattern
from .storage import PackedStorage
from .subclass import SparseTensor, wrap

# A tensor is split into at least this many bands, so that a dense band is a small part of it.
_MIN_BANDS = 8


def cut(tensor: torch.Tensor, dim: int, start: int, stop: int) -> torch.Tensor:
    """Return a contiguous copy of a range along one dimension, which is packed if the tensor is."""
    part = tensor.detach().narrow(dim, start, stop - start)
    if not isinstance(part, SparseTensor):
        return part.clone(memory_format=torch.contiguous_format)
    bands = part.split(_rows_per_band(tensor.shape))
    return _from_bands(((band.to_dense(), band.mask()) for band in bands), part.shape)  # type: ignore[attr-defined]


def join(parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """Concatenate the parts, like `torch.cat`. The result is packed if any part is packed."""
    if not any(isinstance(part, SparseTensor) for part in parts):
        return torch.cat(list(parts), dim)
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    by_part = [part.detach().split(_rows_per_band(shape)) for part in parts]
    rows = ([band] for bands in by_part for band in bands) if dim == 0 else zip(*by_part)
    bands = (
        (torch.cat([piece.to_dense() for piece in row], dim), torch.cat(list(map(_mask, row)), dim))
        for row in rows
    )
    return _from_bands(bands, shape)


def _rows_per_band(shape: Sequence[int]) -> int:
    return max(1, min(PIECE // max(1, torch.Size(shape[1:]).numel()), shape[0] // _MIN_BANDS))


def _mask(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mask() if isinstance(tensor, SparseTensor) else torch.ones_like(tensor, dtype=torch.bool)


def _from_bands(bands: Iterable[tuple[torch.Tensor, torch.Tensor]], shape: Sequence[int]) -> SparseTensor:
    """Pack consecutive bands of rows, each given with its mask, into a tensor of this shape."""
    values, masks = zip(*((dense[mask], mask.reshape(-1)) for dense, mask in bands))
    pattern = Pattern.from_mask(torch.cat(masks))
    storage = PackedStorage(pattern, F.pad(torch.cat(values), (0, pattern.slots - pattern.nnz)))
    return wrap(storage, shape, format_strides(shape, torch.contiguous_format))
