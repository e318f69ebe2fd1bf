"""The rule for foreach ops, fused optimizers and gradient unscaling.

It applies the pointwise rule at each index of the op's lists, but still calls the op only once.
"""

from functools import partial
from typing import Any

import torch

from ...compat.dispatcher_private import op_name
from ...compat.torch_private import OpOverload
from ..geometry import Order
from ..guards import lossy_writes
from ..pattern import Pattern
from ..subclass import SparseTensor
from ..tables import Args, Kwargs, rule
from .arguments import map_tensors, written_tensors
from .fallback import DenseCopies, fallback
from .pointwise import (
    Substitute,
    from_values,
    is_pointwise,
    locked_storages,
    shared_layout_of,
    storages_dropping_nonzeros,
    values_in,
)

aten = torch.ops.aten

_Tensors = list[torch.Tensor]

# These ops count as part of an optimizer's update wherever they are called, so they drop nonzeros silently.
_UPDATES = {
    "aten::_fused_adam_",
    "aten::_fused_adamw_",
    "aten::_fused_sgd_",
    "aten::_fused_adagrad_",
    "aten::_amp_foreach_non_finite_check_and_unscale_",
}


def is_foreach(op: OpOverload) -> bool:
    """Return whether the op is pointwise over lists of tensors."""
    name = op_name(op)
    if not name.startswith("aten::_foreach_"):
        return name in _UPDATES
    single = getattr(aten, name.removeprefix("aten::_foreach_").removesuffix("_"), None)
    if single is None or name == "aten::_foreach_max":  # Only `max` of two tensors is pointwise.
        return False
    return any(is_pointwise(getattr(single, overload)) for overload in single.overloads())


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], torch.Tensor)


def foreach(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Make one call, with packed values where the lists share a layout, and dense copies elsewhere."""
    lists = [arg for arg in args if _is_tensor_list(arg)]
    if (
        len(set(map(len, lists))) != 1
        or "out" in kwargs
        or SparseTensor in map(type, (*args, *kwargs.values()))
    ):
        return fallback(op, args, kwargs)
    misfits = _misfits(lists)
    if misfits is None:
        return fallback(op, args, kwargs)
    written = written_tensors(op, args, kwargs)
    targets = [target for target in written if type(target) is SparseTensor]
    if misfits and any(id(target) in misfits and target._packed.frozen for target in targets):
        return fallback(op, args, kwargs)  # It refuses a lossy write before it has changed any target.
    copies = DenseCopies(op, [target for target in targets if id(target) in misfits])
    if misfits:
        args = map_tensors(lambda t: copies.dense_for(t) if id(t) in misfits else t, args)
        lists = [arg for arg in args if _is_tensor_list(arg)]
    mask_locked = locked_storages([target for target in targets if id(target) not in misfits])
    must_report = bool(targets) and op_name(op) not in _UPDATES and not lossy_writes.dropping_is_expected()
    lost = []
    if must_report and mask_locked:
        lost = storages_dropping_nonzeros(mask_locked, partial(_trial, op, args, kwargs, lists))
        lossy_writes.report(lost)
    results = copies.call([values_in(arg) if _is_tensor_list(arg) else arg for arg in args], kwargs)
    if not written:
        pairs = zip(lists[0], results)
        return [from_values(like, out) if type(like) is SparseTensor else out for like, out in pairs]
    if mask_locked:
        torch._foreach_zero_([storage.background for storage in mask_locked])
    if must_report and not lost:  # Otherwise the trial has warned already.
        lossy_writes.report(copies.storages_dropping_nonzeros())
    copies.write_back()
    # Autograd notices a write by itself only if the op returns the written tensors.
    torch.autograd.graph.increment_version(targets)
    return None


def _misfits(lists: list[_Tensors]) -> set[int] | None:
    """Return the ids of the packed tensors that need a dense copy, because the layouts at their index differ.

    Return None if a tensor needs a dense copy at one index and its packed values at another.
    """
    if _are_packed_alike(lists):
        return set()
    fitting: set[int] = set()
    misfits: set[int] = set()
    for group in zip(*lists):
        # A result takes its layout from the first list.
        ids = fitting if shared_layout_of(group) is group[0] else misfits
        ids.update(id(tensor) for tensor in group if type(tensor) is SparseTensor)
    return misfits if misfits.isdisjoint(fitting) else None


def _layouts(tensors: _Tensors) -> list[tuple[Pattern, Order | None] | None]:
    return [(t._packed.pattern, t._order) if type(t) is SparseTensor else None for t in tensors]


def _are_packed_alike(lists: list[_Tensors]) -> bool:
    """Quickly check for the usual case of an optimizer's lists, in which no tensor needs a dense copy.

    Every list must either have the same layout as the first list at each index, or contain only plain
    scalars.
    """
    first, *others = lists
    layouts = _layouts(first)
    for _, order in filter(None, layouts):
        if order is None or not order.size:
            return False
    return all(
        _layouts(tensors) == layouts
        or not (SparseTensor in map(type, tensors) or any(map(torch.Tensor.dim, tensors)))
        for tensors in others
    )


def _trial(op: OpOverload, args: Args, kwargs: Kwargs, lists: list[_Tensors], substitute: Substitute) -> None:
    """Try the op on stand-ins, to see if it drops nonzeros. A dense index gets one dummy element."""
    is_packed = [SparseTensor in map(type, group) for group in zip(*lists)]

    def stand_ins(tensors: _Tensors) -> _Tensors:
        return [
            substitute(tensor) if packed else torch.ones(1, dtype=tensor.dtype, device="cpu")
            for tensor, packed in zip(tensors, is_packed)
        ]

    op(*(stand_ins(arg) if _is_tensor_list(arg) else map_tensors(substitute, arg) for arg in args), **kwargs)


@rule(aten._foreach_copy_.default)
def foreach_copy(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    targets, sources, *options = args
    if len(targets) != len(sources):
        raise RuntimeError(f"Tensor lists must have the same length, got {len(targets)} and {len(sources)}")
    for target, source in zip(targets, sources):
        target.copy_(source, *options, **kwargs)
    torch.autograd.graph.increment_version(targets)


if hasattr(aten, "_foreach_clone"):

    @rule(aten._foreach_clone.default)
    def foreach_clone(op: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        (tensors,) = args
        return [aten.clone(tensor, **kwargs) for tensor in tensors]
