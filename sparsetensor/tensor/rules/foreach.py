"""Foreach ops, fused optimizers and gradient unscaling: the pointwise rule, at each index of the lists."""

from collections.abc import Collection
from typing import Any

import torch

from ...compat.torch_private import OpOverload, op_name
from .. import discards
from ..subclass import SparseTensor
from ..tables import Args, Kwargs, rule
from .arguments import map_tensors, written_tensors
from .fallback import DenseCopies, fallback
from .pointwise import (
    Substitute,
    from_values,
    is_pointwise,
    locked_storages,
    packed_values,
    shared_layout_of,
    storages_dropping_nonzeros,
)

aten = torch.ops.aten

# These are part of an optimizer's update wherever they are called from.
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


def foreach(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Make one call, with packed values where the lists share a layout, and dense copies elsewhere."""
    lists = [arg for arg in args if _is_tensor_list(arg)]
    all_arguments = (*args, *kwargs.values())
    if (
        len({len(tensors) for tensors in lists}) != 1
        or "out" in kwargs
        or any(isinstance(arg, SparseTensor) for arg in all_arguments)
    ):
        return fallback(op, args, kwargs)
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
    must_report = bool(targets) and op_name(op) not in _UPDATES and not discards.dropping_is_expected()

    def trial(substitute: Substitute) -> None:
        op(
            *_substitute(args, layouts, substitute, lambda t: torch.ones(1, dtype=t.dtype, device="cpu")),
            **kwargs,
        )

    lost = storages_dropping_nonzeros(mask_locked, trial) if must_report and mask_locked else []
    discards.report(lost)
    results = copies.call(_substitute(args, layouts, packed_values, copies.dense_for), kwargs)
    if not targets:
        return [from_values(layouts[i], out) if i in layouts else out for i, out in enumerate(results)]
    if mask_locked:
        torch._foreach_zero_([storage.background for storage in mask_locked])
    if must_report:
        discards.report(
            storage for storage in copies.storages_dropping_nonzeros() if storage.frozen or not lost
        )
    copies.write_back()
    torch.autograd.graph.increment_version([t for t in targets if isinstance(t, SparseTensor)])
    return None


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
