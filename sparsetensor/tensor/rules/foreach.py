"""The rule for foreach ops, fused optimizers and gradient unscaling.

It applies the pointwise rule at each index of the op's lists, but still calls the op only once.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from ...compat.torch_private import OpOverload, op_name
from ..geometry import Order
from ..guards import lossy_writes
from ..pattern import Pattern
from ..storage import PackedStorage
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
from .zeros import Zeros, zeros_after

aten = torch.ops.aten

_Tensors = list[torch.Tensor]

_FUSED_OPTIMIZERS = {
    "aten::_fused_adam_",
    "aten::_fused_adamw_",
    "aten::_fused_sgd_",
    "aten::_fused_adagrad_",
}
# These ops count as part of an optimizer's update wherever they are called, so they drop nonzeros silently.
_UPDATES = _FUSED_OPTIMIZERS | {"aten::_amp_foreach_non_finite_check_and_unscale_"}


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
    if _are_packed_alike(lists):
        return _on_values(op, args, kwargs, lists[0])
    return _with_dense_copies(op, args, kwargs, lists)


def _layouts(tensors: _Tensors) -> list[tuple[Pattern, Order | None] | None]:
    return [(t._packed.pattern, t._order) if type(t) is SparseTensor else None for t in tensors]


def _are_packed_alike(lists: list[_Tensors]) -> bool:
    """Return whether no tensor needs a dense copy, which is the usual case for an optimizer's lists.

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


def _on_values(op: OpOverload, args: Args, kwargs: Kwargs, first: _Tensors) -> _Tensors | None:
    """Run the op on lists that are packed alike. The results are packed like the list `first`."""
    values = [values_in(arg) if _is_tensor_list(arg) else arg for arg in args]
    targets = written_tensors(op, args, kwargs)
    if not targets:
        results = zip(first, op(*values, **kwargs))
        return [from_values(like, out) if type(like) is SparseTensor else out for like, out in results]
    zeros = zeros_after(op, args, kwargs)
    mask_locked = [] if zeros is Zeros.STAY else locked_storages(_changed(op, args, kwargs, targets))
    if zeros is Zeros.MAY_CHANGE and mask_locked and _must_report(op):
        packed = {index for index, tensor in enumerate(first) if type(tensor) is SparseTensor}
        lossy_writes.report(
            storages_dropping_nonzeros(mask_locked, partial(_trial, op, args, kwargs, packed))
        )
    op(*values, **kwargs)
    _reset_backgrounds(mask_locked)
    _increment_versions(targets)
    return None


def _changed(op: OpOverload, args: Args, kwargs: Kwargs, targets: _Tensors) -> _Tensors:
    """Return the targets that the op really modifies.

    A fused optimizer declares that it writes to the gradients, but does so only when it unscales them.
    """
    if op_name(op) not in _FUSED_OPTIMIZERS or kwargs.get("grad_scale") is not None:
        return targets
    parameters, gradients, *_ = args
    return parameters + targets[len(parameters) + len(gradients) :]


def _with_dense_copies(op: OpOverload, args: Args, kwargs: Kwargs, lists: list[_Tensors]) -> Any:
    """Run the op on dense copies at those indices where the lists' layouts differ."""
    layouts = {
        index: first
        for index, group in enumerate(zip(*lists))
        if (first := shared_layout_of(group)) is not None
    }
    stay_packed = {id(tensors[index]) for tensors in lists for index in layouts}
    targets = written_tensors(op, args, kwargs)
    if any(
        id(t) in stay_packed for ts in lists for i, t in enumerate(ts) if i not in layouts and t.dim() > 0
    ):
        return fallback(op, args, kwargs)  # One tensor cannot be both packed and dense in one call.
    copies = DenseCopies(op, [target for target in targets if id(target) not in stay_packed])
    mask_locked = locked_storages(target for target in targets if id(target) in stay_packed)
    must_report = bool(targets) and _must_report(op)
    trial = partial(_trial, op, args, kwargs, layouts)
    lost = storages_dropping_nonzeros(mask_locked, trial) if must_report and mask_locked else []
    lossy_writes.report(lost)
    results = copies.call(_substitute(args, layouts, _packed_values, copies.dense_for), kwargs)
    if not targets:
        return [from_values(layouts[i], out) if i in layouts else out for i, out in enumerate(results)]
    _reset_backgrounds(mask_locked)
    if must_report:
        lossy_writes.report(
            storage for storage in copies.storages_dropping_nonzeros() if storage.frozen or not lost
        )
    copies.write_back()
    _increment_versions(targets)
    return None


def _must_report(op: OpOverload) -> bool:
    """Return whether the user is to be told if this write drops nonzeros."""
    return op_name(op) not in _UPDATES and not lossy_writes.dropping_is_expected()


def _trial(
    op: OpOverload, args: Args, kwargs: Kwargs, packed: Collection[int], substitute: Substitute
) -> None:
    """Try the op on stand-ins, to see if it drops nonzeros. Unpacked tensors become one dummy element."""
    op(*_substitute(args, packed, substitute, lambda t: torch.ones(1, dtype=t.dtype, device="cpu")), **kwargs)


def _substitute(
    args: Args, packed: Collection[int], at_packed: Substitute, at_others: Substitute
) -> list[Any]:
    """Apply `at_packed` to the tensors at the packed indices of each list, and `at_others` to the rest."""
    return [
        [at_packed(tensor) if index in packed else at_others(tensor) for index, tensor in enumerate(arg)]
        if _is_tensor_list(arg)
        else map_tensors(at_packed, arg)
        for arg in args
    ]


def _packed_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._packed.values if isinstance(tensor, SparseTensor) else tensor


def _reset_backgrounds(mask_locked: list[PackedStorage]) -> None:
    if mask_locked:
        torch._foreach_zero_([storage.background for storage in mask_locked])


def _increment_versions(targets: _Tensors) -> None:
    """Tell autograd about the write. It notices by itself only if an op returns the written tensors."""
    torch.autograd.graph.increment_version([t for t in targets if type(t) is SparseTensor])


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
