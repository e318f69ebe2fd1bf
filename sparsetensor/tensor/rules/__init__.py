"""The op rules: what each ATen op does with a SparseTensor, below autograd.

The rules are grouped into families, one per file:

- `views` computes the view's size, strides and offset, and shares the storage.
- `pointwise` runs the op on the packed values, if all operands have the same pattern and memory order.
- `foreach` applies the pointwise rule at each index of the lists of a foreach op or a fused optimizer.
- `creation` and `copies` keep the pattern in `zeros_like`, `clone`, `.to()` and `copy_`.
- `reductions` computes norms, sums, minima and maxima from the packed values.
- `matmul` uses the sparse kernels, or the vendor's kernel on a temporary dense copy.
- `collectives` sends a dense copy, waits, and writes the result back.
- `recurrent` builds the flat weight buffer of cuDNN or MIOpen for one op, and lets autograd save it packed.
- `streams` applies `record_stream` to the packed values.
- `fallback` handles every other op: it unpacks the arguments, runs the op, and writes back modified ones.

A rule is a function `(op, args, kwargs)`. `@rule` registers a rule for specific ops, and `_family_rule`
chooses one for every other op. A new file must be imported here.
"""

from typing import Any

import torch

from ...compat.dispatcher_private import composite_kernel
from ...compat.torch_private import OpOverload
from ..tables import RULES, Args, Kwargs, Rule
from . import (
    collectives,
    copies,
    creation,
    fallback,
    foreach,
    matmul,
    pointwise,
    recurrent,
    reductions,
    streams,
    views,
)

__all__ = ["copies", "creation", "matmul", "recurrent", "reductions"]


def _family_rule(op: OpOverload) -> Rule:
    """Choose the rule of an op that no `@rule` names."""
    if (composite := composite_kernel(op)) is not None:

        def decompose(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
            return composite(*args, **kwargs)

        return decompose
    if op.namespace == "c10d":
        return collectives.collective
    if op.namespace == "aten":
        if torch.Tag.inplace_view in op.tags:
            return views.in_place_view
        if op.is_view:
            return views.view
        if pointwise.is_pointwise(op):
            return pointwise.pointwise
        if foreach.is_foreach(op):
            return foreach.foreach
    return fallback.fallback


RULES.family_rule = _family_rule
streams.record_gradients()
