"""Prevents pruned weights from regrowing in a new parameter that PyTorch derives from packed ones.

Removing `weight_norm` turns the normalised weight into a parameter, and `torch.func.stack_module_state` turns
a stack of parameters into a trainable leaf. Neither can be detected, and a dense result would train without a
mask. So `weight_norm` and `torch.stack` always return packed results for packed parameters.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard
from weakref import WeakSet

import torch

from ...compat import torch_private
from ..geometry import compact_strides, flatten_in
from ..packing import Pack, mask_of, pattern_in
from ..pattern import Pattern
from ..storage import PackedStorage
from ..subclass import SparseTensor
from ..tables import override

# The results of `torch.stack` on packed parameters. A leaf tensor with such a storage becomes a parameter
# when it is made to require a gradient (see `interop/attributes.py`).
stacks_of_parameters: WeakSet[PackedStorage] = WeakSet()


def _may_mask_result(tensor: torch.Tensor) -> TypeGuard[SparseTensor]:
    """Return whether a result that is computed from this tensor may be packed.

    Packing a result masks its gradient. That is correct only if the tensor's own gradient is masked anyway,
    and nothing observes that gradient before it is masked.
    """
    return (
        isinstance(tensor, SparseTensor)
        and tensor._is_param
        and tensor._order is not None
        and not tensor._packed.gradient_is_observed
        and not tensor.is_meta
        and not torch_private.ops_are_intercepted()
    )


@override(torch_private.weight_norm)
def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> torch.Tensor:
    weight = torch_private.weight_norm(v, g, dim)
    if not _may_mask_result(v):
        return weight
    stride = compact_strides(weight)
    return Pack.apply(weight, pattern_in(v, stride), stride, SparseTensor)


@override(torch.stack)
def _stack(tensors: Sequence[torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    stacked = torch.stack(tuple(tensors), *args, **options)
    parameters = [tensor for tensor in tensors if _may_mask_result(tensor)]
    if len(parameters) < len(tensors) or "out" in options:
        return stacked
    stride = compact_strides(stacked)
    # A model may stack its weights in each forward pass, so the result's pattern is cached on the pattern of
    # the first weight.
    known = parameters[0]._packed.pattern.rearranged
    key = (
        args,
        tuple(options.items()),
        stride,
        tuple((p._packed.pattern.digest, p._order) for p in parameters),
    )
    if key not in known:
        mask = torch.stack([mask_of(p) for p in parameters], *args, **options)
        known[key] = Pattern.from_mask(flatten_in(mask, stride))
    packed = Pack.apply(stacked, known[key], stride, SparseTensor)
    stacks_of_parameters.add(packed._packed)
    return packed
