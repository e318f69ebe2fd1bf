"""What each ATen op does with a SparseTensor, one family a file.

A rule is a function `(op, args, kwargs)`. `@rule` gives an op one of its own, and every other op gets its
family's from `_family_rule`. A new file must be imported here.
"""

from typing import Any

import torch

from ...compat.torch_private import OpOverload, composite_kernel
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
