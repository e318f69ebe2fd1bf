"""How a SparseTensor keeps its mask as a parameter: pinning, gradient hooks, `.data` and `.grad`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..compat import torch_private
from ..compat.torch_private import (
    ACCUMULATION_HOOKS,
    GRADIENT_HOOKS,
    never_compiled,
    no_torch_function,
    set_first_hook,
)
from . import discards
from .geometry import compact_strides, flatten_in
from .packing import Pack, check_packable, is_packed_as, mask_of, pack, pattern_in, plain
from .pattern import Pattern
from .storage import PackedStorage
from .subclass import SparseTensor, wrap, wrap_view
from .tables import override

_NO_MEMORY = "a packed parameter has no dense memory: use parameter.to_dense(), or densify the model first"

_DATA: Any = torch.Tensor.data
_GRAD: Any = torch.Tensor.grad
_REQUIRES_GRAD: Any = torch.Tensor.requires_grad


@override(torch.nn.Parameter)
def become_parameter(parameter: SparseTensor) -> None:
    """Pin the storage and install the hooks. Called again whenever the storage or the geometry changes."""
    storage = parameter._packed
    if not storage.has_zero_background():
        raise ValueError(
            f"this SparseTensor holds {storage.background.item()} at its pruned positions, and a parameter "
            "holds zero there: pass x.to_dense(), or SparseTensor.from_dense(x, x.mask())"
        )
    storage.mask_locked = True
    storage.frozen = not parameter.requires_grad
    if not torch_private.is_fake(storage.values):
        torch_private.forbid_raw_access(parameter, _NO_MEMORY)
    # The hook holds a twin, since a reference to the parameter would be a cycle.
    twin = wrap_view(
        storage, parameter.shape, parameter.stride(), parameter.storage_offset(), parameter.dtype
    )
    set_first_hook(parameter, GRADIENT_HOOKS, partial(_mask_gradient, twin))
    set_first_hook(parameter, ACCUMULATION_HOOKS, repack_gradient)


def change_mask(parameter: SparseTensor, packed: PackedStorage) -> None:
    """Take this pattern and these values inside the storage, where every alias and wrapper sees them."""
    storage = parameter._packed
    storage.pattern, storage.values, storage.dense_load = packed.pattern, packed.values, None
    torch.autograd.graph.increment_version(parameter)
    if parameter._is_param:
        repack_gradient(parameter)


def remove_hooks(parameter: torch.Tensor) -> None:
    set_first_hook(parameter, GRADIENT_HOOKS, None)
    set_first_hook(parameter, ACCUMULATION_HOOKS, None)


def gradient_layout(parameter: SparseTensor) -> tuple[Pattern, tuple[int, ...]]:
    """The pattern and strides of a parameter's gradient: its own, unless it is part of a larger tensor."""
    if parameter._order is not None:
        return parameter._packed.pattern, parameter.stride()
    stride = compact_strides(parameter)
    return pattern_in(parameter, stride), stride


def gradient_over(parameter: SparseTensor, values: torch.Tensor) -> SparseTensor:
    """The gradient that has these values, in their memory."""
    pattern, stride = gradient_layout(parameter)
    return wrap(PackedStorage(pattern, values, mask_locked=True), parameter.shape, stride)


def _is_ready(parameter: SparseTensor, grad: torch.Tensor | None) -> bool:
    """The usual case, as a shortcut leaves it, told quickly."""
    return (
        isinstance(grad, SparseTensor)
        and grad._packed.mask_locked
        and grad._packed.pattern is parameter._packed.pattern
        and grad._order is not None
        and grad._order == parameter._order
    )


def as_gradient(parameter: SparseTensor, grad: torch.Tensor) -> SparseTensor:
    """`grad` masked, packed and mask_locked like the parameter. The same object, if it already is."""
    pattern, stride = gradient_layout(parameter)
    if is_packed_as(grad, pattern, stride) and grad._packed.mask_locked:
        return grad
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    packed = (Pack.apply if grad.requires_grad else pack)(grad, pattern, stride)
    packed._packed.mask_locked = True
    return packed


@never_compiled
def _mask_gradient(parameter: SparseTensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    if parameter._packed.dense_load is not None:
        discards.report_regrowth(parameter._packed)
    if grad is not None and parameter._packed.observer is not None:
        parameter._packed.observer(plain(grad).detach().to_dense())
    if grad is None or _is_ready(parameter, grad):
        return None
    with no_torch_function():
        if grad.is_sparse:  # From sparse=True. A hook may not change the layout; accumulation packs it.
            return torch.where(mask_of(parameter), grad.to_dense(), 0).to_sparse(grad.sparse_dim())
        return as_gradient(parameter, grad)


@never_compiled
def repack_gradient(parameter: SparseTensor) -> None:
    """Pack whatever a user's hook, a copy made by autograd, or a change of mask has left in `.grad`."""
    with no_torch_function():
        grad = parameter.grad
        if grad is not None and not _is_ready(parameter, grad):
            parameter.grad = as_gradient(parameter, grad)


@override(_GRAD.__get__)
def _get_grad(tensor: SparseTensor) -> torch.Tensor | None:
    grad = tensor.grad
    # DDP stores plain gradients from C++ (bucket views, or for a parameter that this rank did not use),
    # and relies on finding them there until backward ends.
    misfit = type(grad) is torch.Tensor or (isinstance(grad, SparseTensor) and _has_old_mask(tensor, grad))
    if misfit and tensor._is_param and not torch_private.in_backward():
        repack_gradient(tensor)
        return tensor.grad
    return grad


def _has_old_mask(parameter: SparseTensor, grad: SparseTensor) -> bool:
    """After a checkpoint has changed the mask through an alias. Halfway through `Module.to`, more differs."""
    return grad._packed.pattern is not parameter._packed.pattern and (
        (grad._order, grad.dtype, grad.device) == (parameter._order, parameter.dtype, parameter.device)
    )


@override(_GRAD.__set__)
def _set_grad(tensor: torch.Tensor, grad: Any) -> None:
    # For anything that does not fit, PyTorch raises below.
    fits = isinstance(grad, torch.Tensor) and grad.shape == tensor.shape and grad.device == tensor.device
    if fits and isinstance(tensor, SparseTensor) and tensor._is_param and not tensor._packed.traced_input:
        packed = as_gradient(tensor, grad)
        _report_discards(grad, packed, packed._packed)
        grad = packed
    tensor.grad = grad


def _report_discards(source: torch.Tensor, packed: SparseTensor, target: PackedStorage) -> None:
    """Warn or raise if `source` lost nonzeros when it was packed."""
    if packed is source or source.is_meta or discards.are_expected():
        return
    pattern, stride = packed._packed.pattern, packed.stride()
    if is_packed_as(source, pattern, stride):
        lost = not source._packed.has_zero_background()
    else:
        lost = discards.would_discard(pattern, flatten_in(plain(source).detach().to_dense(), stride))
    if lost:
        discards.report([target])


@override(_DATA.__set__)
def _set_data(tensor: SparseTensor, source: torch.Tensor) -> None:
    """As for a dense tensor, earlier aliases keep the old storage. `Module.to` works through this."""
    if not isinstance(source, torch.Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
    old = tensor._packed
    new = _masked_like(tensor, source) if old.mask_locked else _as_sparse(source)
    tensor.data = new
    tensor._packed, tensor._order = new._packed, new._order
    if old.mask_locked:
        new._packed.mask_locked, new._packed.name, new._packed.dense_load = True, old.name, old.dense_load
        new._packed.observer = old.observer
    if tensor._is_param:
        become_parameter(tensor)


def _masked_like(tensor: SparseTensor, source: torch.Tensor) -> SparseTensor:
    if source.shape != tensor.shape:
        if isinstance(source, SparseTensor) and source._packed.has_zero_background():
            return source  # It brings its own mask.
        raise RuntimeError(
            f"cannot give {tensor._packed.describe()}, of shape {tuple(tensor.shape)}, data of shape "
            f"{tuple(source.shape)}: its mask would not fit. Call sparsetensor.densify(model) first"
        )
    check_packable(source, f"the new data for {tensor._packed.describe()}")
    stride = compact_strides(source)
    pattern = pattern_in(tensor, stride).to(source.device)
    if is_packed_as(source, pattern, stride) and source._packed.has_zero_background():
        return source
    packed = pack(source, pattern, stride)
    _report_discards(source, packed, tensor._packed)
    return packed


def _as_sparse(source: torch.Tensor) -> SparseTensor:
    if isinstance(source, SparseTensor):
        return source
    check_packable(source, "the new data")
    stride = compact_strides(source)
    pattern = Pattern.all_kept(source.numel(), source.device)
    return wrap(PackedStorage(pattern, flatten_in(source.detach(), stride)), source.shape, stride)


def _refuse_plain_target(target: torch.Tensor, source: torch.Tensor) -> None:
    if isinstance(source, SparseTensor) and not isinstance(target, SparseTensor):
        raise RuntimeError(
            "a plain tensor cannot take a SparseTensor as its .data: assign source.to_dense(), or use "
            "target.copy_(source)"
        )


torch_private.check_data_assignments(_refuse_plain_target)


def _tracking_frozen(setter: Callable[..., Any]) -> Callable[..., Any]:
    def set_requires_grad(tensor: SparseTensor, *args: Any, **kwargs: Any) -> Any:
        result = setter(tensor, *args, **kwargs)
        if tensor._is_param:
            tensor._packed.frozen = not tensor.requires_grad
        return result

    return set_requires_grad


def _after_rebinding(register: Callable[..., Any]) -> Callable[..., Any]:
    """After `swap_tensors`, the dict that takes the user's hook is not the one that autograd reads."""

    def register_hook(tensor: SparseTensor, hook: Callable[..., Any]) -> Any:
        if tensor._is_param:
            become_parameter(tensor)
        return register(tensor, hook)

    return register_hook


for _setter in (torch.Tensor.requires_grad_, _REQUIRES_GRAD.__set__):
    override(_setter)(_tracking_frozen(_setter))
for _register in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
    override(_register)(_after_rebinding(_register))
