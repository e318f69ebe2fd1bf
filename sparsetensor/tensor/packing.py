"""Between plain and packed tensors: masks in a given memory order, and the differentiable conversions."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch

from ..compat.torch_private import never_compiled
from ..errors import MaskError
from .geometry import compact_strides, flatten_in, format_strides, order_of
from .pattern import Pattern
from .storage import PackedStorage
from .subclass import DTYPES, SparseTensor, dense_copy, span, wrap
from .tables import override


def plain(tensor: Any) -> Any:
    """A dense copy of a SparseTensor, outside autograd. Anything else as it is."""
    return dense_copy(tensor) if isinstance(tensor, SparseTensor) else tensor


@override(SparseTensor.mask)
def mask_of(tensor: SparseTensor) -> torch.Tensor:
    storage = tensor._packed
    if tensor.element_size() != storage.values.element_size():
        raise RuntimeError("a view with another element size has no mask: call mask() on its base")
    mask = storage.pattern.mask(*span(tensor)).as_strided(tensor.shape, tensor.stride())
    return mask if tensor._order is not None else mask.clone()


def pattern_in(tensor: SparseTensor, stride: Sequence[int]) -> Pattern:
    """The tensor's mask as a pattern over a buffer of its own with these compact strides."""
    pattern = tensor._packed.pattern
    if tensor._order is None:
        return Pattern.from_mask(flatten_in(mask_of(tensor), stride))
    if pattern.full or stride == tensor.stride():
        return pattern
    key = tensor._order, order_of(tensor.shape, stride, pattern.numel)
    if key[0] == key[1]:
        return pattern
    if key not in pattern.rearranged:
        pattern.rearranged[key] = Pattern.from_mask(flatten_in(mask_of(tensor), stride))
    return pattern.rearranged[key]


def pack(tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> SparseTensor:
    """A new tensor with `tensor`'s entries where the pattern keeps them and zeros elsewhere."""
    if is_packed_as(tensor, pattern, stride):
        storage = PackedStorage(pattern, tensor._packed.values.clone())
        storage.background.zero_()
    else:
        storage = PackedStorage(pattern, pattern.gather(flatten_in(plain(tensor).detach(), stride)))
    return wrap(storage, tensor.shape, stride)


def is_packed_as(tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> TypeGuard[SparseTensor]:
    return (
        isinstance(tensor, SparseTensor)
        and tensor._packed.pattern is pattern
        and tensor._order is not None
        and (tensor.stride() == stride or tensor._order == order_of(tensor.shape, stride, pattern.numel))
    )


def rearrange(tensor: SparseTensor, stride: Sequence[int]) -> PackedStorage:
    """The tensor's contents in another memory order. Its own storage, if the order is the same."""
    storage, pattern = tensor._packed, pattern_in(tensor, stride)
    if is_packed_as(tensor, pattern, stride):
        return storage
    values = pattern.gather(flatten_in(dense_copy(tensor), stride))
    if not pattern.full:
        values[-1:].copy_(storage.background)
    return PackedStorage(pattern, values, name=storage.name)


class Pack(torch.autograd.Function):
    """`pack`, with a gradient: a mask is its own derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> SparseTensor:
        ctx.layout = pattern, stride
        return pack(tensor, pattern, stride)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        return Pack.apply(grad, *ctx.layout).to_dense(), None, None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: SparseTensor) -> torch.Tensor:
        dense = dense_copy(tensor)
        # Detached, because autograd forbids writing to a view that a Function returns.
        return dense.detach() if tensor._order is not None else dense.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return grad


def check_packable(tensor: torch.Tensor, what: str) -> None:
    if tensor.dtype not in DTYPES:
        raise MaskError(
            f"{what} is {tensor.dtype}: only float64, float32, float16 and bfloat16 can be packed"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise MaskError(f"{what} is not an ordinary dense tensor: convert it to one first")
    if tensor.is_meta:
        raise MaskError(f"{what} is on the meta device, so it has no values to pack: load it first")


def check_mask_shape(has: torch.Size, needs: torch.Size, what: str) -> None:
    if has != needs:
        hint = ": transpose it" if len(has) == 2 and has[::-1] == needs else ""
        raise MaskError(f"the mask for {what} has shape {tuple(has)}, not {tuple(needs)}{hint}")


def as_mask(mask: Any, shape: torch.Size, what: str) -> torch.Tensor:
    """`mask` as a bool tensor. Never broadcast, transposed or rounded."""
    if not isinstance(mask, torch.Tensor):
        try:
            mask = torch.tensor(mask.copy() if hasattr(mask, "copy") else mask, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise MaskError(
                f"the mask for {what} is a {type(mask).__name__}, not a tensor or array"
            ) from None
    if mask.is_meta:
        raise MaskError(f"the mask for {what} is on the meta device, so it has no values")
    check_mask_shape(mask.shape, shape, what)
    mask = mask.detach().to_dense()
    if mask.dtype == torch.bool:
        return mask
    kept = mask == 1
    stray = ~kept & (mask != 0)
    if stray.any():
        raise MaskError(
            f"the mask for {what} holds {mask[stray][0].item()}, but only 0 (prune) and 1 (keep) are "
            "allowed. Compare scores with a threshold first, or load pruned weights and call sparsify(model)"
        )
    return kept


@override(SparseTensor.from_dense)
def from_dense(dense: torch.Tensor, mask: torch.Tensor) -> SparseTensor:
    if not isinstance(dense, torch.Tensor):
        raise TypeError(f"from_dense takes a tensor, not a {type(dense).__name__}")
    check_packable(dense, "the tensor")
    stride = compact_strides(dense)
    mask = as_mask(mask, dense.shape, "the tensor").to(dense.device)
    return Pack.apply(dense, Pattern.from_mask(flatten_in(mask, stride)), stride)


override(SparseTensor.to_dense, torch.Tensor.to_dense)(_Unpack.apply)


@override(SparseTensor.indices)
def indices_of(tensor: SparseTensor) -> torch.Tensor:
    return pattern_in(tensor, format_strides(tensor.shape, torch.contiguous_format)).kept_indices()


@override(SparseTensor.values)
def values_of(tensor: SparseTensor) -> torch.Tensor:
    if tensor._order is None or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.to_dense().reshape(-1)[indices_of(tensor)]
    return rearrange(tensor, format_strides(tensor.shape, torch.contiguous_format)).kept.clone()
