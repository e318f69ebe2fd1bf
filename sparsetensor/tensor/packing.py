"""Packing a tensor with a pattern, and reading a packed tensor's mask, indices and values.

A pattern lists positions in memory, so one mask has a different pattern in each memory order. For example, a
channels-last weight has its own pattern. The `stride` arguments here select the memory order. They must be
compact, which means that they leave no gap and no overlap.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeGuard

import torch
import torch.nn.functional as F

from ..backends.positions import PIECE
from ..compat.torch_private import (
    AutogradContext,
    is_batched,
    never_compiled,
    no_torch_function,
    transforms_active,
)
from .encodings import join_pieces
from .geometry import flatten_in, order_of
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
    if tensor._order is not None and tensor.is_contiguous():
        return tensor._packed.pattern.kept_indices()
    return Pattern.from_mask(mask_of(tensor).flatten()).kept_indices()


def values_of(tensor: PackedView) -> torch.Tensor:
    """Return a differentiable copy of the stored entries, in row-major order."""
    if tensor._order is not None and tensor.is_contiguous() and not transforms_active():
        return _KeptValues.apply(tensor)
    return tensor.to_dense().reshape(-1)[indices_of(tensor)]


def pattern_in(tensor: PackedView, stride: Sequence[int]) -> Pattern:
    """Return the pattern that the tensor's mask would have in a new tensor with these strides."""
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
    """Return whether the tensor views a whole storage that has this pattern, in this memory order."""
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


def repacked_storage(tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> PackedStorage:
    """Like `packed_storage`, but convert a large packed tensor in pieces instead of unpacking it whole.

    This synchronizes with the GPU.
    """
    old = tensor._packed if isinstance(tensor, PackedView) else None
    is_large = pattern.numel > PIECE and not tensor.is_meta
    if old is None or old.pattern is pattern or not (is_large and is_packed_as(tensor, old.pattern, stride)):
        return packed_storage(tensor, pattern, stride)
    count = min(64, math.ceil(pattern.numel / PIECE))
    bounds = pairwise(pattern.numel * number // count for number in range(count + 1))
    pieces = (
        old.pattern.scatter(old.values, start, stop)[pattern.mask(start, stop)] for start, stop in bounds
    )
    return PackedStorage(pattern, join_pieces(pieces, old.values.new_zeros(pattern.slots)))


def rearrange(tensor: PackedView, stride: Sequence[int]) -> PackedStorage:
    """Return storage with the tensor's contents in this memory order.

    If the tensor is already in that order, the result is the tensor's own storage and not a copy.
    """
    storage, pattern = tensor._packed, pattern_in(tensor, stride)
    if is_packed_as(tensor, pattern, stride):
        return storage
    values = pattern.gather(flatten_in(dense_copy(tensor), stride))
    if not pattern.full:
        values[-1:].copy_(storage.background)
    return PackedStorage(pattern, values, name=storage.name)


class Pack(torch.autograd.Function):
    """Packs a tensor into a new tensor of the class `kind`. Backward masks the incoming gradient."""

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
    """Makes a dense copy of a packed tensor. Backward passes the incoming gradient on unchanged."""

    @staticmethod
    def forward(ctx: AutogradContext, tensor: PackedView) -> torch.Tensor:
        dense = dense_copy(tensor)
        # Detached, because autograd forbids writing to a view that a Function returns.
        return dense.detach() if tensor._order is not None else dense.clone()

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return grad


class _KeptValues(torch.autograd.Function):
    """Copies the kept values of a contiguous packed tensor. Its gradient is packed like the tensor."""

    @staticmethod
    def forward(ctx: AutogradContext, tensor: PackedView) -> torch.Tensor:
        ctx.layout = type(tensor), tensor._packed.pattern, tensor.shape, tensor.stride()
        return tensor._packed.kept.clone()

    @staticmethod
    @never_compiled
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        kind, pattern, shape, stride = ctx.layout
        if torch.is_grad_enabled() or is_batched(grad) or type(grad) is not torch.Tensor:
            # This backward is itself being differentiated, batched or traced, so it needs torch's own ops.
            return grad.new_zeros(pattern.numel).index_add(0, pattern.kept_indices(), grad).view(shape)
        with no_torch_function():
            values = F.pad(grad, (0, pattern.slots - pattern.nnz))
            return kind._over(PackedStorage(pattern, values), shape, stride)
