"""Foreach ops, fused optimizers and gradient unscaling: the pointwise rule, at each index of the lists."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from ...compat.torch_private import OpOverload, op_name
from .. import discards
from ..subclass import SparseTensor
from ..tables import Args, Kwargs, rule
from .arguments import map_tensors, written
from .fallback import DenseCopies, fallback
from .pointwise import from_values, is_pointwise, leader, locked_storages, losers, packed_values

aten = torch.ops.aten

# These are part of an optimizer step wherever they are called from.
_STEPS = {
    "aten::_fused_adam_",
    "aten::_fused_adamw_",
    "aten::_fused_sgd_",
    "aten::_fused_adagrad_",
    "aten::_amp_foreach_non_finite_check_and_unscale_",
}

StandIn = Callable[[torch.Tensor], torch.Tensor]


def is_foreach(op: OpOverload) -> bool:
    name = op_name(op)
    if not name.startswith("aten::_foreach_"):
        return name in _STEPS
    single = getattr(aten, name.removeprefix("aten::_foreach_").removesuffix("_"), None)
    if single is None or name == "aten::_foreach_max":  # Only `max` of two tensors is pointwise.
        return False
    return any(is_pointwise(getattr(single, overload)) for overload in single.overloads())


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], torch.Tensor)


def _substitute(args: Args, packed: Collection[int], inside: StandIn, outside: StandIn) -> list[Any]:
    """The arguments, with `inside` applied at the packed indices of each list and `outside` at the rest."""
    return [
        [inside(tensor) if index in packed else outside(tensor) for index, tensor in enumerate(arg)]
        if _is_tensor_list(arg)
        else map_tensors(inside, arg)
        for arg in args
    ]


def foreach(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    lists = [arg for arg in args if _is_tensor_list(arg)]
    loose = (*args, *kwargs.values())
    if (
        len({len(tensors) for tensors in lists}) != 1
        or "out" in kwargs
        or any(isinstance(arg, SparseTensor) for arg in loose)
    ):
        return fallback(op, args, kwargs)
    leaders = {
        index: first for index, group in enumerate(zip(*lists)) if (first := leader(group)) is not None
    }
    in_step = {id(tensors[index]) for tensors in lists for index in leaders}
    targets = written(op, args, kwargs)
    if any(id(t) in in_step for ts in lists for i, t in enumerate(ts) if i not in leaders and t.dim() > 0):
        return fallback(op, args, kwargs)  # One tensor cannot be both packed and dense in one call.
    copies = DenseCopies(op, [target for target in targets if id(target) not in in_step])
    mask_locked = locked_storages(target for target in targets if id(target) in in_step)
    checked = bool(targets) and op_name(op) not in _STEPS and not discards.are_expected()

    def trial(stand_in: StandIn) -> None:
        op(
            *_substitute(args, leaders, stand_in, lambda t: torch.ones(1, dtype=t.dtype, device="cpu")),
            **kwargs,
        )

    lost = losers(mask_locked, trial) if checked and mask_locked else []
    discards.report(lost)
    results = copies.call(_substitute(args, leaders, packed_values, copies.stand_in), kwargs)
    if not targets:
        return [from_values(leaders[i], out) if i in leaders else out for i, out in enumerate(results)]
    if mask_locked:
        torch._foreach_zero_([storage.background for storage in mask_locked])
    if checked:
        discards.report(storage for storage in copies.losers() if storage.frozen or not lost)
    copies.write_back()
    torch.autograd.graph.increment_version([t for t in targets if isinstance(t, SparseTensor)])
    return None


@rule(aten._foreach_copy_.default)
def foreach_copy(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    targets, sources = args[:2]
    if len(targets) != len(sources):
        raise RuntimeError(f"Tensor lists must have the same length, got {len(targets)} and {len(sources)}")
    for target, source in zip(targets, sources):
        target.copy_(source, *args[2:], **kwargs)
    torch.autograd.graph.increment_version(targets)


if hasattr(aten, "_foreach_clone"):

    @rule(aten._foreach_clone.default)
    def foreach_clone(op: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return [aten.clone(tensor, **kwargs) for tensor in args[0]]
