"""`PackedView`, a strided view of packed storage, and functions that copy a view into dense memory."""

from collections.abc import Sequence
from typing import Self, TypeVar

import torch

from ..compat import torch_private
from .geometry import Geometry, Order, extent, order_of
from .storage import PackedStorage


class PackedView(torch.Tensor):
    """The data of a SparseTensor. SparseTensor is the only subclass, and adds all the behaviour.

    The functions that SparseTensor's methods call are written against this base class, so that they need not
    import SparseTensor, which would be circular. Like everything in this folder, they expect
    `__torch_function__` to be disabled.
    """

    _packed: PackedStorage
    # The size and strides if this tensor views each entry of its storage exactly once, and otherwise None.
    # In two tensors with the same order and pattern, each slot of the values holds the same entry.
    _order: Order | None
    # The attribute by which PyTorch marks a tensor subclass as a parameter.
    _is_param: bool
    # Whether a copy into this tensor comes from a distributed checkpoint. Its views inherit the mark.
    _receives_checkpoint = False
    # Whether this is a parameter of a module. `guards/swaps.py` protects only such parameters.
    _in_module = False

    @classmethod
    def _over(
        cls, storage: PackedStorage, size: Sequence[int], stride: Sequence[int], order: Order | None = None
    ) -> Self:
        """Make a tensor over the whole of `storage`, with compact strides. Pass their order if known."""
        pattern = storage.pattern
        tensor = torch_private.make_wrapper(
            cls, size, stride, dtype=storage.values.dtype, device=pattern.device
        )
        tensor._packed = storage
        tensor._order = order or order_of(size, stride, pattern.numel)
        return tensor

    @classmethod
    def _over_part(cls, storage: PackedStorage, geometry: Geometry) -> Self:
        """Make a tensor over any part of `storage`."""
        flat = cls._over(storage, (storage.pattern.numel,), (1,))
        with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
            return flat._adopt(geometry.view_of(flat))

    def _adopt(self, plain_view: torch.Tensor) -> Self:
        """Turn the result of a view op on this tensor into a packed tensor that shares this storage.

        With dispatch disabled, a view op returns a plain tensor that has the right geometry and no memory.
        Dispatch must still be disabled when this method is called.
        """
        tensor = torch_private.make_subclass(type(self), plain_view)
        tensor._packed = self._packed
        if self._receives_checkpoint:
            tensor._receives_checkpoint = True
        update_order(tensor)
        return tensor


View = TypeVar("View", bound=PackedView)

OWN_ATTRIBUTES = ("_packed", "_order", "_is_param", "_in_module", "_receives_checkpoint", "_former_owner")


def users_attributes(tensor: torch.Tensor) -> dict[str, object]:
    """Return the attributes that the user, or another library, has set on the tensor."""
    return {key: value for key, value in vars(tensor).items() if key not in OWN_ATTRIBUTES}


def update_order(tensor: PackedView) -> None:
    """Recompute the tensor's `_order` after its size, strides or offset have changed."""
    storage = tensor._packed
    whole = tensor.dtype == storage.values.dtype and tensor.storage_offset() == 0
    tensor._order = order_of(tensor.shape, tensor.stride(), storage.pattern.numel) if whole else None


def wrap_like(like: View, storage: PackedStorage) -> View:
    """Make a tensor over `storage` that has the same size, strides and offset as `like`."""
    if like._order is None:
        return like._over_part(storage, Geometry.of(like))
    return like._over(storage, like.shape, like.stride(), like._order)


def span(tensor: PackedView) -> tuple[int, int]:
    """Return the start and stop of the range of the dense buffer that contains the tensor's entries."""
    length = extent(tensor.shape, tensor.stride())
    start: int = tensor.storage_offset() if length else 0  # type: ignore[assignment]
    return start, start + length


def view_in(buffer: torch.Tensor, tensor: PackedView) -> torch.Tensor:
    """Return the dense equivalent of `tensor`, as a view of `buffer`, which is its unpacked storage."""
    return Geometry.of(tensor).view_of(buffer)


def dense_copy(tensor: PackedView) -> torch.Tensor:
    """Return a plain tensor with the same contents and strides. Autograd does not record the copy.

    For a slice, only the slice's range of the buffer is unpacked.
    """
    pattern, values = tensor._packed.pattern, tensor._packed.values
    if tensor._order is not None:
        return pattern.scatter(values).as_strided(tensor.shape, tensor.stride())
    if tensor.dtype != values.dtype:
        return view_in(pattern.scatter(values), tensor)
    return pattern.scatter(values, *span(tensor)).as_strided(tensor.shape, tensor.stride())


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense copy of a packed tensor, outside autograd. Return any other argument unchanged."""
    return dense_copy(tensor) if isinstance(tensor, PackedView) else tensor
