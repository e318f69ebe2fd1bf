"""Remembering which function has joined packed tensors into a flat dense buffer."""

from enum import Enum, auto
from weakref import WeakKeyDictionary

import torch

from ...compat import torch_private


class Origin(Enum):
    """The function that made a flat buffer out of packed tensors."""

    CAT = auto()
    FLATTEN_DENSE_TENSORS = auto()


_origins: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()


def note_origin(buffer: torch.Tensor, origin: Origin) -> None:
    """Remember, for as long as the buffer's memory lives, which function made it."""
    if type(buffer) is torch.Tensor and buffer.dim() == 1 and not torch_private.transforms_active():
        _origins[buffer.untyped_storage()] = origin


def origin_of(part: torch.Tensor) -> Origin | None:
    """Return the origin of the buffer in which this tensor lies, if it has one."""
    return _origins.get(part.untyped_storage()) if type(part) is torch.Tensor else None
