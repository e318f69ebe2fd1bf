"""The rules for norms, sums, minima and maxima over a whole tensor, computed from its packed values."""

import math

import torch

from ...compat.torch_private import OpOverload
from ..subclass import SparseTensor
from ..tables import Args, Kwargs, rule
from .fallback import fallback

aten = torch.ops.aten


def _with_same_norm(tensor: torch.Tensor, order: float) -> torch.Tensor:
    """Return a short plain tensor with the same norm, in which one entry replaces all pruned entries.

    If that is not possible, return the tensor itself.
    """
    if not isinstance(tensor, SparseTensor) or tensor._order is None:
        return tensor
    storage = tensor._packed
    if storage.mask_locked or storage.pattern.full or math.isinf(order):
        return storage.values
    if order < 1:  # The factor `scale` below would overflow, or is undefined.
        return tensor
    scale = (storage.pattern.numel - storage.pattern.nnz) ** (1 / order)
    # The scaled background could overflow in float16, even if the norm is computed in float32.
    if tensor.dtype == torch.float16 and scale > 1:
        return tensor
    return torch.cat([storage.kept, storage.background * scale])


@rule(aten.linalg_vector_norm.default)
def vector_norm(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    tensor, order, dims, keepdim = args + (2, None, False)[len(args) - 1 :]
    rank = tensor.dim()
    if dims and sorted(dim + rank if dim < 0 else dim for dim in dims) != list(range(rank)):
        return fallback(op, args, kwargs)
    norm = fallback(op, (_with_same_norm(tensor, order), order), kwargs)
    return norm.view([1] * rank) if keepdim else norm


@rule(aten._foreach_norm.Scalar)
def foreach_norm(op: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    tensors, *options = args
    order = next(iter(options), 2)
    shortened = [_with_same_norm(tensor, order) for tensor in tensors]
    return fallback(op, (shortened, *options), kwargs)


@rule(aten.max.default, aten.min.default, aten.any.default, aten.all.default)
def extreme(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Reduce the packed values directly, since the number of pruned entries does not affect these ops."""
    (tensor,) = args
    return fallback(op, args, kwargs) if tensor._order is None else op(tensor._packed.values)


@rule(aten.sum.default)
def total(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Add the kept values, and the background once for each pruned entry."""
    (tensor,) = args
    storage = tensor._packed
    dtype = kwargs.get("dtype") or tensor.dtype
    if tensor._order is None or dtype != tensor.dtype:
        return fallback(op, args, kwargs)
    if storage.mask_locked or storage.pattern.full:
        return op(storage.values)
    wide = torch.promote_types(dtype, torch.float32)
    pruned = storage.pattern.numel - storage.pattern.nnz
    return (storage.kept.sum(dtype=wide) + storage.background.sum(dtype=wide) * pruned).to(dtype)
