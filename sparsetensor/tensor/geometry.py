"""Arithmetic on sizes and strides."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Order(NamedTuple):
    """The memory order of a tensor: which position in its buffer each entry has.

    Tensors with equal orders have the same layout. The stride of a dimension of length 1 has no effect on the
    layout, so it is stored as 0.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]


class Geometry(NamedTuple):
    """The part of a buffer that a tensor views. A `dtype` other than the buffer's reinterprets the bits."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int | torch.SymInt
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        return Geometry(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def view_of(self, buffer: torch.Tensor) -> torch.Tensor:
        """Return the view of a flat buffer that has this geometry."""
        if self.dtype != buffer.dtype:
            whole_elements = buffer.nbytes // self.dtype.itemsize * self.dtype.itemsize
            buffer = buffer[: whole_elements // buffer.element_size()].view(self.dtype)
        return buffer.as_strided(self.size, self.stride, self.offset)


def order_of(size: Sequence[int], stride: Sequence[int], numel: int) -> Order | None:
    """Return the order of a tensor that views each of a buffer's `numel` entries once, or else None."""
    covered = 1
    for step, length in sorted((step, length) for length, step in zip(size, stride) if length != 1):
        if step != covered and numel != 0:
            return None
        covered *= length
    if covered != numel:
        return None
    return Order(tuple(size), tuple(0 if length == 1 else step for length, step in zip(size, stride)))


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """Return the length of the range of the buffer from a tensor's first entry to its last."""
    if any(length == 0 for length in size):
        return 0
    return 1 + sum((length - 1) * step for length, step in zip(size, stride))


def format_strides(size: Sequence[int], memory_format: torch.memory_format) -> tuple[int, ...]:
    """Return the strides that a new tensor of this size and memory format would have."""
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def compact_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the tensor's own strides if they leave no gap and no overlap, and otherwise row-major ones."""
    if order_of(tensor.shape, tensor.stride(), tensor.numel()) is not None:
        return tensor.stride()
    return format_strides(tensor.shape, torch.contiguous_format)


def flatten_in(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    """Flatten a plain tensor in the memory order of these compact strides.

    The result is a view if the tensor is already in that order.
    """
    if any(length != 1 and has != wants for length, has, wants in zip(tensor.shape, tensor.stride(), stride)):
        tensor = tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)
    return tensor.as_strided((tensor.numel(),), (1,))
