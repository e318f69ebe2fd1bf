"""Prevents ranks from training with different masks, and ZeRO from training a buffer instead of the weights.

Both cases are detected when a slice of a flat dense buffer is written to a packed parameter, and both checks
need to know how that buffer was made. This module records which function concatenated packed tensors into the
buffer. The checks are in `rules/copies.py`, for DDP's initial broadcast, and in `flat_buffers.py`.
"""

from enum import Enum, auto
from weakref import WeakKeyDictionary

import torch

from ...compat import torch_private


class Origin(Enum):
    """The function that made a flat buffer out of packed tensors."""

    CAT = auto()
    FLATTEN_DENSE_TENSORS = auto()


_origins: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()


def record_origin(buffer: torch.Tensor, origin: Origin) -> None:
    """Remember, for as long as the buffer's memory lives, which function made it."""
    if type(buffer) is torch.Tensor and buffer.dim() == 1 and not torch_private.transforms_active():
        _origins[buffer.untyped_storage()] = origin


def origin_of(part: torch.Tensor) -> Origin | None:
    """Return the origin of the buffer that this tensor is a view of, or None if none was recorded."""
    return _origins.get(part.untyped_storage()) if type(part) is torch.Tensor else None
