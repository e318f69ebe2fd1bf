"""Arithmetic on sizes and strides."""

from collections.abc import Sequence

import torch

# A size and its strides, with those of length-1 dimensions, which mean nothing, set to 0.
Order = tuple[tuple[int, ...], tuple[int, ...]]


def order_of(size: Sequence[int], stride: Sequence[int], numel: int) -> Order | None:
    """The memory order of a tensor that visits each of a buffer's `numel` entries once, or else None."""
    covered = 1
    for step, length in sorted((step, length) for length, step in zip(size, stride) if length != 1):
        if step != covered and numel != 0:
            return None
        covered *= length
    if covered != numel:
        return None
    return tuple(size), tuple(0 if length == 1 else step for length, step in zip(size, stride))


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many buffer entries lie from a tensor's first to its last."""
    if any(length == 0 for length in size):
        return 0
    return 1 + sum((length - 1) * step for length, step in zip(size, stride))


def format_strides(size: Sequence[int], memory_format: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def compact_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's own strides if they leave no gap and no overlap, and otherwise row-major ones."""
    if order_of(tensor.shape, tensor.stride(), tensor.numel()) is not None:
        return tensor.stride()
    return format_strides(tensor.shape, torch.contiguous_format)


def flatten_in(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    """A plain tensor's entries in the memory order that these compact strides give. A view if possible."""
    if any(length != 1 and has != wants for length, has, wants in zip(tensor.shape, tensor.stride(), stride)):
        tensor = tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)
    return tensor.as_strided((tensor.numel(),), (1,))
