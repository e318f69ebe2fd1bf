"""How a packed parameter keeps its mask: its storage is mask-locked, and its gradient has hooks.

`nn.Parameter(t)` sets `t._is_param`, and the setter of that attribute calls `become_parameter`. This covers
every way of creating a parameter: `sparsify`, `deepcopy`, unpickling and `load_state_dict(assign=True)`.

There are two hooks. `_mask_gradient` masks and packs each gradient as it arrives. `repack_gradient` packs
`.grad` again after accumulation, in case a user's hook has made the gradient dense.
"""

from collections.abc import Callable
from functools import partial

import torch

from ..compat import torch_private
from ..compat.torch_private import HookKind, never_compiled, no_torch_function, set_first_hook
from .checkpoint_loads import forget_dense_load, watch_new_parameters
from .geometry import compact_strides
from .guards import lossy_writes
from .guards.optimizer_steps import watch_optimizer_steps
from .guards.shared_memory import check_no_process_shares, is_shared
from .guards.stock_dtensor import watch_for_dtensors
from .packing import Pack, is_packed_as, mask_of, packed_storage, pattern_in
from .parameter_info import ParameterInfo
from .pattern import Pattern
from .storage import PackedStorage
from .tables import getter
from .view import PackedView, View, plain, wrap_like

_stored_gradient = getter("grad")
_NO_MEMORY = "a packed parameter has no dense memory: use parameter.to_dense(), or densify the model first"


def become_parameter(parameter: PackedView) -> None:
    """Lock the mask and install the gradient hooks. Call it again when storage or geometry changes."""
    storage = parameter._packed
    if not storage.has_zero_background():
        raise ValueError(
            f"this SparseTensor holds {storage.background.item()} at its pruned positions, and a parameter "
            "holds zero there: pass x.to_dense(), or SparseTensor.from_dense(x, x.mask()). If it comes "
            "from a parametrization, call sparsetensor.densify(model) first"
        )
    storage.mask_locked = True
    storage.info = storage.info or ParameterInfo()
    storage.info.frozen = not parameter.requires_grad
    if not torch_private.is_fake(storage.values):
        torch_private.forbid_raw_access(parameter, _NO_MEMORY)
    # The hook holds an alias, since a reference to the parameter itself would be a cycle.
    set_first_hook(parameter, HookKind.GRADIENT, partial(_mask_gradient, wrap_like(parameter, storage)))
    set_first_hook(parameter, HookKind.AFTER_ACCUMULATION, repack_gradient)
    watch_optimizer_steps()
    watch_new_parameters()
    watch_for_dtensors()


def remove_hooks(parameter: torch.Tensor) -> None:
    """Remove the gradient hooks that `become_parameter` installed. The user's hooks stay."""
    for kind in HookKind:
        set_first_hook(parameter, kind, None)


def allow_swap(parameter: PackedView) -> None:
    """Let `swap_tensors` replace the parameter's contents, which `guards/swaps.py` would otherwise refuse."""
    lossy_writes.report_stale_graphs(parameter._packed)
    parameter._in_module = False


def observe_gradient(parameter: PackedView, observer: Callable[[torch.Tensor], None] | None) -> None:
    """Call `observer` with each of the parameter's gradients, dense and unmasked. Pass None to stop."""
    storage = parameter._packed
    storage.info = storage.info or ParameterInfo()
    storage.info.gradient_observer = observer


def gradient_observer(parameter: PackedView) -> Callable[[torch.Tensor], None] | None:
    """Return the observer, for an autograd node that masks the gradient in place of the parameter's hook."""
    info = parameter._packed.info
    return None if info is None else info.gradient_observer


def change_mask(parameter: PackedView, contents: PackedView) -> None:
    """Replace the parameter's mask and values with those of `contents`, which must not be used afterwards.

    The parameter's storage object is updated in place, so every alias and wrapper sees the change.
    """
    storage, packed = parameter._packed, contents._packed
    values = packed.values
    if storage.mask_locked and is_shared(parameter):
        if packed.pattern is storage.pattern:
            values = storage.values.copy_(values)
        else:
            check_no_process_shares(parameter, storage.describe())
            values.share_memory_()
    lossy_writes.report_stale_graphs(storage)
    storage.pattern, storage.values = packed.pattern, values
    forget_dense_load(parameter)
    torch.autograd.graph.increment_version(parameter)
    if parameter._is_param:
        repack_gradient(parameter)


def gradient_layout(parameter: PackedView) -> tuple[Pattern, tuple[int, ...]]:
    """Return the pattern and strides for a parameter's gradient.

    They are the parameter's own, unless the parameter is a slice of a larger tensor.
    """
    if parameter._order is not None:
        return parameter._packed.pattern, parameter.stride()
    stride = compact_strides(parameter)
    return pattern_in(parameter, stride), stride


def gradient_from_values(parameter: View, values: torch.Tensor) -> View:
    """Wrap packed values as a gradient of the parameter, without copying them."""
    pattern, stride = gradient_layout(parameter)
    return parameter._over(PackedStorage(pattern, values, mask_locked=True), parameter.shape, stride)


def as_gradient(parameter: PackedView, grad: torch.Tensor) -> PackedView:
    """Return `grad` masked, packed and mask-locked like the parameter. If it already is, it is not copied."""
    pattern, stride = gradient_layout(parameter)
    if is_packed_as(grad, pattern, stride) and grad._packed.mask_locked:
        return grad
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if grad.requires_grad:
        packed = Pack.apply(grad, pattern, stride, type(parameter))
    else:
        packed = parameter._over(packed_storage(grad, pattern, stride), grad.shape, stride)
    packed._packed.mask_locked = True
    return packed


def _is_packed_like(parameter: PackedView, grad: torch.Tensor) -> bool:
    """Quickly check for the usual case: the gradient is packed and mask-locked like the parameter."""
    if not isinstance(grad, PackedView):
        return False
    storage, order = grad._packed, grad._order
    same_order = order is not None and (order is parameter._order or order == parameter._order)
    return same_order and storage.mask_locked and storage.pattern is parameter._packed.pattern


@never_compiled
def _mask_gradient(parameter: PackedView, grad: torch.Tensor | None) -> torch.Tensor | None:
    """Mask and pack each gradient as it arrives. Returning None tells autograd to keep the gradient."""
    if (info := parameter._packed.info) is not None:
        if info.dense_load is not None:
            lossy_writes.report_regrowth(parameter._packed.describe(), info)
        if grad is not None and info.gradient_observer is not None:
            info.gradient_observer(plain(grad).detach().to_dense())
    if grad is None or _is_packed_like(parameter, grad):
        return None
    with no_torch_function():
        if grad.is_sparse:
            # A layer with `sparse=True`. A hook may not change the layout, so `repack_gradient` packs it.
            return torch.where(mask_of(parameter), grad.to_dense(), 0).to_sparse(grad.sparse_dim())
        return as_gradient(parameter, grad)


@never_compiled
def repack_gradient(parameter: PackedView) -> None:
    """Pack whatever a user's hook, a copy made by autograd, or a change of mask has left in `.grad`."""
    with no_torch_function():
        grad = _stored_gradient(parameter)
        if grad is not None and not _is_packed_like(parameter, grad):
            parameter.grad = as_gradient(parameter, grad)
