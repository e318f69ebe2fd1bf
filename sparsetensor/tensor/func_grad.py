"""Masked gradients under `torch.func.grad`, `vjp` and `jacrev`.

These transforms differentiate wrappers of their own, which lack the parameter's hooks and hide its class. The
first that the library hears of one is an op on the tensor inside a wrapper.
"""

from functools import partial

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import callers
from ..compat.torch_private import tensors_in_tree
from .packing import mask_of
from .view import PackedView

# The first wrapper of each transform that has been served.
_served = WeakIdKeyDictionary()


def mask_func_gradients() -> None:
    """Put a masking hook on each running transform's wrapper of a packed parameter, once."""
    for inputs in callers.inputs_of_func_grad():
        first = next(tensors_in_tree(inputs), None)
        if first is None or first in _served:
            continue
        _served[first] = True
        for wrapper in tensors_in_tree(inputs):
            tensor = torch.func.debug_unwrap(wrapper)
            if isinstance(tensor, PackedView) and tensor._packed.mask_locked:
                wrapper.register_hook(partial(_masked, mask_of(tensor)))


def _masked(kept: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else torch.where(kept, grad, 0)
