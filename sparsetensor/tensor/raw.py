"""The interface through which the rest of the package reads and builds the contents of a SparseTensor.

Code outside `tensor/` calls these functions instead of touching a tensor's storage. Autograd does not record
them, and they copy nothing unless they say so. The pattern and the values that they return describe the whole
storage, even if the tensor is only a slice of it: `covers_storage` tells the two cases apart.
"""

from collections.abc import Sequence

import torch

from .packing import rearrange
from .pattern import Pattern
from .storage import PackedStorage
from .subclass import SparseTensor, wrap
from .view import PackedView, wrap_like


def pattern(tensor: PackedView) -> Pattern:
    """Return the tensor's mask, with its positions in memory order."""
    return tensor._packed.pattern


def values(tensor: PackedView) -> torch.Tensor:
    """Return the vector that the tensor stores: its kept values, and then the value of all pruned entries."""
    return tensor._packed.values


def kept(tensor: PackedView) -> torch.Tensor:
    """Return a view of the kept values alone, in memory order."""
    return tensor._packed.kept


def background(tensor: PackedView) -> torch.Tensor:
    """Return a view of the value of all pruned entries. It is empty if nothing is pruned."""
    return tensor._packed.background


def has_zero_background(tensor: PackedView) -> bool:
    """Return whether pruned entries are zero. This synchronizes the device unless the mask is locked."""
    return tensor._packed.has_zero_background()


def is_mask_locked(tensor: PackedView) -> bool:
    """Return whether the tensor is a parameter, a gradient or a view of one, so that writes keep its mask."""
    return tensor._packed.mask_locked


def covers_storage(tensor: PackedView) -> bool:
    """Return whether the tensor views each entry of its storage exactly once. A slice does not."""
    return tensor._order is not None


def name(tensor: PackedView) -> str | None:
    """Return the name of the parameter that the tensor is, or was copied from."""
    return tensor._packed.name


def set_name(tensor: PackedView, new: str | None) -> None:
    """Set the name by which messages refer to the tensor."""
    tensor._packed.name = new


def describe(tensor: PackedView) -> str:
    """Return what to call the tensor in a message, such as "parameter 'fc.weight'"."""
    return tensor._packed.describe()


def replace_values(tensor: PackedView, new: torch.Tensor) -> None:
    """Replace the stored values of the tensor and of all its views. The mask stays the same."""
    tensor._packed.values = new


def with_values(like: SparseTensor, new: torch.Tensor) -> SparseTensor:
    """Return a tensor that stores the values `new`, with the mask, shape and strides of `like`."""
    return wrap_like(like, PackedStorage(like._packed.pattern, new))


def in_order(tensor: SparseTensor, stride: Sequence[int]) -> SparseTensor:
    """Return the tensor in the memory order of these compact strides. It is copied only if necessary."""
    return wrap(rearrange(tensor, stride), tensor.shape, stride)


def assemble(
    mask: Pattern,
    vector: torch.Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    *,
    mask_locked: bool = False,
    name: str | None = None,
) -> SparseTensor:
    """Return a tensor that stores `vector` as its values, with this mask and these compact strides."""
    return wrap(PackedStorage(mask, vector, mask_locked=mask_locked, name=name), shape, stride)
