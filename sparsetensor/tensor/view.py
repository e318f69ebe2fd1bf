"""A tensor as a strided view of packed storage: making one, and reading it into dense memory."""

from collections.abc import Sequence
from typing import Self, TypeVar

import torch

from ..compat import torch_private
from .geometry import Geometry, Order, extent, order_of
from .storage import PackedStorage


class PackedView(torch.Tensor):
    """The data of a SparseTensor, which is the only subclass and adds all the behaviour.

    The functions that SparseTensor's methods call are written against this class, so that they can lie below
    it. Like everything in this folder, they expect `__torch_function__` to be off.
    """

    _packed: PackedStorage
    # The size and strides, if this tensor shows each entry of its storage exactly once, and otherwise None.
    # Two tensors with the same order and pattern have the same entry in each slot of their values.
    _order: Order | None
    # PyTorch's mark for a parameter whose class is a tensor subclass.
    _is_param: bool
    # Whether a copy into this tensor comes from a distributed checkpoint. Its views inherit the mark.
    _receives_checkpoint = False
    # Whether this is a parameter that a module holds, which `swaps.py` then guards.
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
        tensor._packed, tensor._order = storage, order or order_of(size, stride, pattern.numel)
        return tensor

    @classmethod
    def _over_part(cls, storage: PackedStorage, geometry: Geometry) -> Self:
        """Make a tensor over any part of `storage`."""
        flat = cls._over(storage, (storage.pattern.numel,), (1,))
        with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
            return flat._adopt(geometry.view_of(flat))

    def _adopt(self, bare_view: torch.Tensor) -> Self:
        """Make the result of a view op on this tensor a tensor over the same storage.

        With dispatch off, such an op gives a plain tensor that has the right geometry and no memory.
        Dispatch must still be off.
        """
        tensor = torch_private.make_subclass(type(self), bare_view)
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
    """Work the tensor's order out again, after its geometry has changed."""
    storage = tensor._packed
    whole = tensor.dtype == storage.values.dtype and tensor.storage_offset() == 0
    tensor._order = order_of(tensor.shape, tensor.stride(), storage.pattern.numel) if whole else None


def wrap_like(like: View, storage: PackedStorage) -> View:
    """Make a tensor that shows the same entries of `storage` as `like` does of its own storage."""
    if like._order is None:
        return like._over_part(storage, Geometry.of(like))
    return like._over(storage, like.shape, like.stride(), like._order)


def span(tensor: PackedView) -> tuple[int, int]:
    """Return the start and the stop of the part of the dense buffer that the tensor can see."""
    length = extent(tensor.shape, tensor.stride())
    start: int = tensor.storage_offset() if length else 0  # type: ignore[assignment]
    return start, start + length


def view_in(buffer: torch.Tensor, tensor: PackedView) -> torch.Tensor:
    """Return the plain tensor that `tensor` stands for, as a view of its storage's dense buffer."""
    return Geometry.of(tensor).view_of(buffer)


def dense_copy(tensor: PackedView) -> torch.Tensor:
    """Return a plain tensor with the same contents and strides, outside autograd.

    Of a slice, only the slice's part of the buffer is scattered.
    """
    pattern, values = tensor._packed.pattern, tensor._packed.values
    if tensor._order is not None:
        return pattern.scatter(values).as_strided(tensor.shape, tensor.stride())
    if tensor.dtype != values.dtype:
        return view_in(pattern.scatter(values), tensor)
    return pattern.scatter(values, *span(tensor)).as_strided(tensor.shape, tensor.stride())


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense copy of a packed tensor, outside autograd, and any other argument as it is."""
    return dense_copy(tensor) if isinstance(tensor, PackedView) else tensor
