"""Packing a tensor under a pattern, and reading a packed tensor's mask, indices and values.

A pattern numbers the entries of a buffer, so one mask has a different pattern in each memory order. Where a
function takes `stride`, those are compact strides that name the order.
"""

from collections.abc import Sequence
from typing import TypeGuard

import torch

from ..compat.torch_private import AutogradContext, never_compiled
from .geometry import flatten_in, format_strides, order_of
from .pattern import Pattern
from .storage import PackedStorage
from .view import PackedView, dense_copy, plain, span


def mask_of(tensor: PackedView) -> torch.Tensor:
    """Return a new bool tensor of the same shape that is true at the stored entries."""
    storage = tensor._packed
    if tensor.element_size() != storage.values.element_size():
        raise RuntimeError("a view with another element size has no mask: call mask() on its base")
    mask = storage.pattern.mask(*span(tensor)).as_strided(tensor.shape, tensor.stride())
    return mask if tensor._order is not None else mask.clone()


def indices_of(tensor: PackedView) -> torch.Tensor:
    """Return the row-major positions of the stored entries, ascending, as a new tensor."""
    return pattern_in(tensor, format_strides(tensor.shape, torch.contiguous_format)).kept_indices()


def values_of(tensor: PackedView) -> torch.Tensor:
    """Return a differentiable copy of the stored entries, in row-major order."""
    if tensor._order is None or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.to_dense().reshape(-1)[indices_of(tensor)]
    return rearrange(tensor, format_strides(tensor.shape, torch.contiguous_format)).kept.clone()


def pattern_in(tensor: PackedView, stride: Sequence[int]) -> Pattern:
    """Return the pattern that the tensor's mask has in a buffer of its own with these strides."""
    pattern = tensor._packed.pattern
    if tensor._order is None:
        return Pattern.from_mask(flatten_in(mask_of(tensor), stride))
    if pattern.full or stride == tensor.stride():
        return pattern
    order = order_of(tensor.shape, stride, pattern.numel)
    if order == tensor._order:
        return pattern
    if (tensor._order, order) not in pattern.rearranged:
        pattern.rearranged[tensor._order, order] = Pattern.from_mask(flatten_in(mask_of(tensor), stride))
    return pattern.rearranged[tensor._order, order]


def is_packed_as(tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> TypeGuard[PackedView]:
    """Return whether the tensor shows the whole of a storage with this pattern, in this memory order."""
    return (
        isinstance(tensor, PackedView)
        and tensor._packed.pattern is pattern
        and tensor._order is not None
        and (tensor.stride() == stride or tensor._order == order_of(tensor.shape, stride, pattern.numel))
    )


def packed_storage(tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> PackedStorage:
    """Return new storage with the tensor's entries where the pattern keeps them, and zeros elsewhere."""
    if not is_packed_as(tensor, pattern, stride):
        return PackedStorage(pattern, pattern.gather(flatten_in(plain(tensor).detach(), stride)))
    storage = PackedStorage(pattern, tensor._packed.values.clone())
    storage.background.zero_()
    return storage


def rearrange(tensor: PackedView, stride: Sequence[int]) -> PackedStorage:
    """Return storage with the tensor's contents in this memory order: its own, if it is in that order."""
    storage, pattern = tensor._packed, pattern_in(tensor, stride)
    if is_packed_as(tensor, pattern, stride):
        return storage
    values = pattern.gather(flatten_in(dense_copy(tensor), stride))
    if not pattern.full:
        values[-1:].copy_(storage.background)
    return PackedStorage(pattern, values, name=storage.name)


class Pack(torch.autograd.Function):
    """Packs a tensor into a new one of the class `kind`. Its gradient is the incoming one, masked."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        tensor: torch.Tensor,
        pattern: Pattern,
        stride: Sequence[int],
        kind: type[PackedView],
    ) -> PackedView:
        ctx.arguments = pattern, stride, kind
        return kind._over(packed_storage(tensor, pattern, stride), tensor.shape, stride)

    @staticmethod
    @never_compiled
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:  # type: ignore[override]
        return Pack.apply(grad, *ctx.arguments).to_dense(), None, None, None


class Unpack(torch.autograd.Function):
    """Makes a plain copy of a packed tensor. Its gradient is the incoming one."""

    @staticmethod
    def forward(ctx: AutogradContext, tensor: PackedView) -> torch.Tensor:
        dense = dense_copy(tensor)
        # Detached, because autograd forbids writing to a view that a Function returns.
        return dense.detach() if tensor._order is not None else dense.clone()

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return grad
