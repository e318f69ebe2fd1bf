"""Masked gradients under `torch.func.grad`, `vjp` and `jacrev`.

They differentiate wrappers of their own, which lack the parameter's hooks and hide its class. The first
that the library hears of them is an op on the tensor inside.
"""

from functools import partial

import torch

from ..compat import torch_private
from .packing import mask_of
from .subclass import SparseTensor
from .tables import override


@override(torch.func.grad)
def _mask_gradients() -> None:
    for wrapper, tensor in torch_private.newly_differentiated():
        if isinstance(tensor, SparseTensor) and tensor._packed.mask_locked:
            wrapper.register_hook(partial(_masked, mask_of(tensor)))


def _masked(kept: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else torch.where(kept, grad, 0)
