"""Overrides that keep the mask when `.grad`, `.data` or `.requires_grad` is set, or a hook is registered."""

import copy
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from ...compat import dispatcher_private, torch_private
from ..checks import DTYPES, check_packable
from ..geometry import compact_strides, flatten_in
from ..guards import flat_buffers, lossy_writes
from ..guards.derived_weights import stacks_of_parameters
from ..guards.low_rank_writes import refuse_low_rank_change
from ..packing import is_packed_as, pattern_in
from ..parameter import as_gradient, become_parameter, repack_gradient
from ..pattern import Pattern
from ..storage import PackedStorage
from ..subclass import SparseTensor, pack, wrap
from ..tables import getter, override, setter
from ..view import PackedView, plain

_DENSIFY_FIRST = ". Call sparsetensor.densify(model) first"


@override(getter("grad"))
def _get_grad(tensor: SparseTensor) -> torch.Tensor | None:
    grad = tensor.grad
    # DDP's C++ code stores plain gradients: bucket views, or the gradient of a parameter that this rank did
    # not use. It expects them to stay in `.grad` until backward ends, so they are packed only after that.
    misfit = type(grad) is torch.Tensor or (isinstance(grad, SparseTensor) and _has_old_mask(tensor, grad))
    if misfit and tensor._is_param and not torch_private.in_backward():
        repack_gradient(tensor)
        return tensor.grad
    return grad


def _has_old_mask(parameter: SparseTensor, grad: SparseTensor) -> bool:
    """Return whether the gradient differs from the parameter only in its mask.

    That happens after a checkpoint has changed the parameter's mask through an alias. In the middle of
    `Module.to`, the order, dtype or device differs too, and the gradient must not be touched.
    """
    return grad._packed.pattern is not parameter._packed.pattern and (
        (grad._order, grad.dtype, grad.device) == (parameter._order, parameter.dtype, parameter.device)
    )


@override(setter("grad"))
def _set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    is_parameter = (
        isinstance(tensor, SparseTensor) and tensor._is_param and not tensor._packed.is_compiler_input
    )
    # PyTorch's own setter, below, raises the error for a gradient of the wrong type, shape or device.
    if (
        is_parameter
        and isinstance(grad, torch.Tensor)
        and (grad.shape, grad.device) == (tensor.shape, tensor.device)
    ):
        assert isinstance(tensor, SparseTensor)
        flat_buffers.refuse_gradient_buffer(tensor, grad)
        packed = as_gradient(tensor, grad)
        if _loses_nonzeros(grad, packed):
            lossy_writes.report([packed._packed])
        grad = packed
    tensor.grad = grad


def _loses_nonzeros(source: torch.Tensor, packed: PackedView) -> bool:
    """Return whether packing `source` into `packed` dropped nonzeros that the user should hear about."""
    if packed is source or source.is_meta or lossy_writes.dropping_is_expected():
        return False
    pattern, stride = packed._packed.pattern, packed.stride()
    if is_packed_as(source, pattern, stride):
        return not source._packed.has_zero_background()
    return lossy_writes.would_discard(pattern, flatten_in(plain(source).detach().to_dense(), stride))


@override(setter("data"))
def _set_data(tensor: SparseTensor, source: torch.Tensor) -> None:
    """Give the tensor new storage, as `Module.to` does. Existing aliases keep the old storage."""
    if not isinstance(source, torch.Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
    old = tensor._packed
    if not old.mask_locked and not tensor.requires_grad and source.dtype not in DTYPES:
        torch.utils.swap_tensors(tensor, source.detach())  # It has no mask to keep, so it becomes plain.
        return
    new = _packed_with_mask_of(tensor, source) if old.mask_locked else _as_sparse(source)
    tensor.data = new
    tensor._packed, tensor._order = new._packed, new._order
    if old.mask_locked:
        new._packed.mask_locked = True
        new._packed.name = old.name
    if tensor._is_param:
        new._packed.info = copy.copy(old.info)
        become_parameter(tensor)


def _packed_with_mask_of(tensor: SparseTensor, source: torch.Tensor) -> PackedView:
    """Return `source` packed as the new data of a mask-locked tensor, and report any lost nonzeros."""
    if source.shape != tensor.shape:
        if isinstance(source, SparseTensor) and source._packed.has_zero_background():
            return source  # It brings its own mask.
        raise RuntimeError(
            f"cannot give {tensor._packed.describe()}, of shape {tuple(tensor.shape)}, data of shape "
            f"{tuple(source.shape)}: its mask would not fit. Call sparsetensor.densify(model) first. To "
            "shard a packed model, use sparsetensor.distributed.fully_shard"
        )
    check_packable(source, f"the new data for {tensor._packed.describe()}", _DENSIFY_FIRST)
    stride = compact_strides(source)
    pattern = pattern_in(tensor, stride).to(source.device)
    if is_packed_as(source, pattern, stride) and source._packed.has_zero_background():
        return source
    packed = pack(source, pattern, stride)
    if tensor._is_param and not lossy_writes.dropping_is_expected():
        flat_buffers.refuse_move_into_buffer(tensor, source, packed)
    if _loses_nonzeros(source, packed):
        refuse_low_rank_change(tensor, plain(source).to_dense())
        lossy_writes.report([tensor._packed])
    if tensor._is_param and not lossy_writes.dropping_is_expected():
        flat_buffers.warn_of_lost_alias(tensor, source)
    return packed


def _as_sparse(source: torch.Tensor) -> SparseTensor:
    if isinstance(source, SparseTensor):
        return source
    check_packable(source, "the new data", _DENSIFY_FIRST)
    stride = compact_strides(source)
    pattern = Pattern.all_kept(source.numel(), source.device)
    return wrap(PackedStorage(pattern, flatten_in(source.detach(), stride)), source.shape, stride)


def _refuse_plain_target(target: torch.Tensor, source: torch.Tensor) -> None:
    if isinstance(source, SparseTensor) and not isinstance(target, SparseTensor):
        raise RuntimeError(
            "a plain tensor cannot take a SparseTensor as its .data: assign source.to_dense(), or use "
            "target.copy_(source)"
        )


dispatcher_private.check_data_assignments(_refuse_plain_target)


@override(torch.Tensor.requires_grad_)
def _requires_grad_(tensor: SparseTensor, requires_grad: bool = True) -> SparseTensor:
    tensor.requires_grad_(requires_grad)
    _record_whether_frozen(tensor)
    return tensor


@override(setter("requires_grad"))
def _set_requires_grad(tensor: SparseTensor, requires_grad: bool) -> None:
    tensor.requires_grad = requires_grad
    _record_whether_frozen(tensor)


def _record_whether_frozen(tensor: SparseTensor) -> None:
    storage = tensor._packed
    if tensor._is_param and storage.info is not None:
        storage.info.frozen = not tensor.requires_grad
    elif storage in stacks_of_parameters and tensor.requires_grad and tensor.is_leaf:
        tensor._is_param = storage.has_zero_background()


@override(torch.Tensor.register_hook)
def _register_hook(tensor: SparseTensor, hook: Callable[[torch.Tensor], object]) -> RemovableHandle:
    _bind_hooks_again(tensor)
    return tensor.register_hook(hook)


@override(torch.Tensor.register_post_accumulate_grad_hook)
def _register_accumulation_hook(
    tensor: SparseTensor, hook: Callable[[torch.Tensor], None]
) -> RemovableHandle:
    _bind_hooks_again(tensor)
    return tensor.register_post_accumulate_grad_hook(hook)


def _bind_hooks_again(tensor: SparseTensor) -> None:
    """Attach the parameter's dicts of hooks to autograd again, before the user registers a hook.

    After `swap_tensors`, the dict that would receive the user's hook is not the dict that autograd reads.
    """
    if tensor._is_param:
        become_parameter(tensor)
