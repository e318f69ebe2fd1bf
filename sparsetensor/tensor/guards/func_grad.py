"""Prevents `torch.func` from returning unmasked derivatives for a packed parameter.

`grad`, `vjp` and `jacrev` differentiate their own wrappers of the parameters. A wrapper lacks the parameter's
gradient hooks and hides its class, so the library first learns of a transform when an op reaches the tensor
inside a wrapper. That op finds the wrappers on the call stack, and registers a masking hook on each.

In forward mode, the tangent is masked when it is attached to the parameter. That is not possible for a `jvp`
inside another transform, which raises an error.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...compat import callers
from ...compat.torch_private import (
    CannotTrace,
    OpOverload,
    is_fake,
    make_dual,
    no_torch_func,
    tensors_in_tree,
)
from ..packing import mask_of
from ..tables import Args, override
from ..view import PackedView

# The transforms whose wrappers already have hooks. Each is identified by its first wrapper.
_hooked_transforms = WeakIdKeyDictionary()


def mask_func_gradients(op: OpOverload, args: Args) -> None:
    """Register a masking hook, once, on each running transform's wrapper of a packed parameter.

    The wrappers are not accessible under torch.compile. In that case this function forces a graph break, so
    that the transform runs eagerly.
    """
    storages = (tensor._packed for tensor in tensors_in_tree(args) if isinstance(tensor, PackedView))
    if any(storage.mask_locked and is_fake(storage.values) for storage in storages):
        raise CannotTrace(op)
    for inputs, is_forward_mode in callers.inputs_of_func_grad():
        if is_forward_mode:
            if any(_wrapped_parameters(inputs)):
                raise RuntimeError(
                    "inside another transform of torch.func, jvp and jacfwd cannot mask the tangent of a "
                    "packed parameter. Make them the outer transform, as hessian does, or use jacrev"
                )
        elif (first := next(tensors_in_tree(inputs), None)) is not None and first not in _hooked_transforms:
            _hooked_transforms[first] = True
            for wrapper, parameter in _wrapped_parameters(inputs):
                wrapper.register_hook(partial(_masked, mask_of(parameter)))


def _wrapped_parameters(inputs: object) -> Iterator[tuple[torch.Tensor, PackedView]]:
    """Yield each wrapper among the inputs that holds a packed parameter, with that parameter."""
    for wrapper in tensors_in_tree(inputs):
        tensor = torch.func.debug_unwrap(wrapper)
        if tensor is not wrapper and isinstance(tensor, PackedView) and tensor._packed.mask_locked:
            yield wrapper, tensor


@override(make_dual)
def _with_masked_tangent(primal: torch.Tensor, tangent: torch.Tensor, level: int) -> torch.Tensor:
    if isinstance(primal, PackedView) and primal._packed.mask_locked and tangent.shape == primal.shape:
        with no_torch_func():
            kept = mask_of(primal)
        tangent = torch.where(kept, tangent, 0)
    return make_dual(primal, tangent, level=level)


def _masked(kept: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else torch.where(kept, grad, 0)
