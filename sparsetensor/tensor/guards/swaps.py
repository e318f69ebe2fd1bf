"""Prevents `torch.utils.swap_tensors` from dropping a parameter's mask, gradient, hooks or attributes.

A parametrization uses `swap_tensors` to store the result of its `right_inverse`. The swap does not go through
`__torch_function__`. But it exchanges first the two tensors' `__class__` and then their `__dict__`, so this
module checks those two assignments.

A swap that would lose the mask raises an error. A swap that keeps the mask also carries over the gradient,
hooks and attributes, to match a dense parameter, which PyTorch updates without a swap.

Only a module's parameter is guarded. The other tensor of a swap is a temporary, whose contents may be
replaced.
"""

import copy
from typing import Any

import torch

from ...compat.torch_private import HookKind, no_torch_function
from ...errors import MaskError
from ..checkpoint_loads import is_being_loaded
from ..packing import pattern_in
from ..parameter import become_parameter
from ..tables import getter
from ..view import PackedView, users_attributes

# Between the two `__dict__` assignments of a swap, the parameter's old `__dict__` refers back to the
# parameter under this key.
_FORMER_OWNER = "_former_owner"
_stored_gradient = getter("grad")
_class_attribute = vars(object)["__class__"]
_dict_attribute = next(vars(base)["__dict__"] for base in torch.Tensor.__mro__ if "__dict__" in vars(base))


def _is_guarded(tensor: PackedView) -> bool:
    """Return whether this is a module's parameter that is not being loaded. A load may change its mask."""
    return tensor._in_module and not is_being_loaded(tensor)


def _refusal(parameter: PackedView) -> MaskError:
    return MaskError(
        f"{parameter._packed.describe()} would be swapped for a tensor that lacks its mask, as when a "
        "parametrization is added, assigned to or removed. Call sparsetensor.densify(model) first, and "
        "sparsify afterwards"
    )


def _set_class(tensor: PackedView, kind: type) -> None:
    if _is_guarded(tensor) and not issubclass(kind, PackedView):
        raise _refusal(tensor)
    _class_attribute.__set__(tensor, kind)


def _set_dict(tensor: PackedView, attributes: dict[str, Any]) -> None:
    # A plain tensor that has just received this class in a swap has no packed storage yet, and is not
    # guarded.
    if _is_guarded(tensor) and not attributes.get("_in_module"):
        order, storage = attributes["_order"], attributes["_packed"]
        with no_torch_function():
            if order is None or storage.pattern.numel != tensor.numel():
                raise _refusal(tensor)
            if pattern_in(tensor, order.stride).digest != storage.pattern.digest:
                raise _refusal(tensor)
        attributes.update(users_attributes(tensor) | attributes, _in_module=True)
        storage.name, storage.info = tensor._packed.name, copy.copy(tensor._packed.info)
        vars(tensor)[_FORMER_OWNER] = tensor
    elif (parameter := attributes.pop(_FORMER_OWNER, None)) is not None and tensor._is_param:
        _hand_over(parameter, tensor)
    _dict_attribute.__set__(tensor, attributes)


def _hand_over(parameter: PackedView, successor: PackedView) -> None:
    """Copy the parameter's hooks and gradient to `successor`, whose autograd state it is about to receive."""
    with no_torch_function():
        for kind in HookKind:
            setattr(successor, kind.value, getattr(parameter, kind.value))
        become_parameter(successor)
        grad = _stored_gradient(parameter)
        if grad is None:
            return
        if (grad.shape, grad.dtype, grad.device) == (successor.shape, successor.dtype, successor.device):
            successor.grad = grad


# The getters are built-in functions, so reading either attribute runs no Python.
guarded_class: Any = property(type, _set_class)
guarded_dict: Any = property(_dict_attribute.__get__, _set_dict)
