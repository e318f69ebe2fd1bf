"""Finding tied parameters, and giving all tied or replicated copies of a parameter the same values."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..errors import MaskError
from ..model import sharded
from ..model.distributed_module import ParameterPlace
from ..tensor import SparseTensor, raw
from .grid import Grid, disagreement
from .layers import Layer


class Tie(NamedTuple):
    """A parameter that has several names.

    Attributes:
        names: all of its names. The parameter of the first name replaces the parameters of the other names.
        stages: the stages that hold a copy. The stage of the first name comes first.
    """

    names: tuple[str, ...]
    stages: tuple[int, ...]


def find(
    layers: Mapping[str, Layer], declared: Iterable[Sequence[str]], stage_of: Mapping[str, int]
) -> list[Tie]:
    """Return the declared ties, merged with the ties that already exist between the given modules."""
    groups: list[list[str]] = []
    same = defaultdict(list)
    for name, layer in layers.items():
        if isinstance(layer, nn.Module):
            for key, parameter in layer.named_parameters(name, remove_duplicate=False):
                same[id(parameter)].append(key)
    for names in declared:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names) or len(set(names)) < 2:
            raise ValueError("ties must list groups of parameter names, such as [('0.weight', '5.weight')]")
        groups.append(list(names))
    merged: list[list[str]] = []
    for names in groups + [names for names in same.values() if len(names) > 1]:
        touched = [group for group in merged if not set(group).isdisjoint(names)]
        merged = [group for group in merged if group not in touched]
        merged.append(list(dict.fromkeys(name for group in (*touched, names) for name in group)))

    def stage(key: str) -> int:
        for name, number in stage_of.items():
            if key.startswith(f"{name}."):
                return number
        raise ValueError(f"ties names {key!r}, which is in no layer: start it with its layer's name")

    return [Tie(tuple(names), tuple(dict.fromkeys(map(stage, names)))) for names in merged]


def parameter_places(grid: Grid, stage: nn.Module, ties: Sequence[Tie]) -> dict[str, ParameterPlace]:
    """Return the shape, dtype and ranks of each parameter of the whole model. This is a collective."""
    own = [
        (name, grid.stage, tuple(parameter.shape), str(parameter.dtype).removeprefix("torch."))
        for name, parameter in stage.named_parameters(remove_duplicate=False)
    ]
    tie_of = {name: tie for tie in ties for name in tie.names}
    places: dict[str, ParameterPlace] = {}
    for name, number, shape, dtype in grid.reduce(
        own, list.__add__, grid.ranks(range(grid.stages), [grid.replica])
    ):
        tie = tie_of.get(name, Tie((name,), (number,)))
        like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        place = ParameterPlace(name, like, grid.places[:, sorted(tie.stages)].flatten().tolist())
        places[name] = next((places[alias] for alias in tie.names if alias in places), place)
    return places


def describe_layout(tensor: torch.Tensor) -> str:
    """Describe everything that must match for two ranks' values to line up, including the mask."""
    own = sharded.local_part(tensor)
    mask = raw.pattern(own).digest[:8].hex() if isinstance(own, SparseTensor) else "none"
    order = "" if own.is_contiguous() else f", strides {own.stride()}"
    return f"{tuple(own.shape)} {own.dtype}{order}{', frozen' * (not tensor.requires_grad)}, mask {mask}"


def _describe_shape(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return the tensor's shape and, for a DTensor, its placements."""
    return (*tensor.shape, *map(repr, tensor.placements if sharded.is_shard(tensor) else ()))


def layout_mismatch(name: str, one: object, other: object) -> Exception:
    """Return the error for two results of `describe_layout`: a MaskError if only the masks differ."""
    if str(one).partition(", mask ")[0] == str(other).partition(", mask ")[0]:
        return MaskError(
            f"{name} has a different mask on some ranks: seed every rank alike, or load one mask on all"
        )
    return disagreement(name, one, other)


@torch.no_grad()
def synchronise(grid: Grid, stage: nn.Module, ties: Sequence[Tie]) -> None:
    """Make all copies of a parameter equal. This is a collective.

    Every replica copies the first replica's values, and every tied name gets the parameter of the first name.
    Under tensor parallelism, tensors that are not sharded are copied from the first shard.
    """
    own = dict(stage.named_parameters(remove_duplicate=False))
    state = {name: t for name, t in stage.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
    with grid.agreement(layout_mismatch) as facts:
        facts[f"the number of tensors in stage {grid.stage}"] = len(state)
        for name, tensor in state.items():
            key = repr(name) if sharded.cut_dim(tensor) is None else grid.of_shard(repr(name))
            facts[key] = describe_layout(tensor)
        tied = own.keys() & {name for tie in ties for name in tie.names}
        facts.update({f"shape of {name}": _describe_shape(own[name]) for name in tied})
    if missing := [name for tie in ties for name in tie.names if f"shape of {name}" not in facts]:
        raise ValueError(f"ties names {missing[0]!r}, but its layer has no such parameter")
    for tie in ties:
        if len(set((shapes := {name: facts.get(f"shape of {name}") for name in tie.names}).values())) > 1:
            raise ValueError(f"tied parameters must have one shape, but have {shapes}")
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        is_sharded, own_part = sharded.cut_dim(tensor) is not None, sharded.local_part(tensor)
        copies = grid.ranks([grid.stage]) if is_sharded else grid.places[:, grid.stage].flatten().tolist()
        if (first := grid.broadcast(own_part, copies)) is not own_part:
            own_part.copy_(first)
    for tie in (tie for tie in ties if grid.stage in tie.stages):
        names = [name for name in tie.names if name in own]
        shared = _from_first_stage(grid, tie, own[names[0]], names[0])
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(stage.get_submodule(owner), attribute, shared)


def _from_first_stage(grid: Grid, tie: Tie, parameter: nn.Parameter, name: str) -> nn.Parameter:
    """Return a tied parameter with the values that its first stage has.

    The result is `parameter` itself, updated in place, unless its mask or layout must change.
    """
    own = sharded.local_part(parameter)
    first, requires_grad = grid.broadcast(
        (own, parameter.requires_grad), grid.ranks(tie.stages, [grid.replica])
    )
    if first is own:
        return parameter
    if sharded.is_shard(parameter):
        sharded.fill(parameter, first.to(own.device, own.dtype))
        return parameter.requires_grad_(requires_grad)  # type: ignore[return-value]
    if describe_layout(first.requires_grad_(requires_grad)) == describe_layout(parameter):
        return parameter.copy_(first)  # type: ignore[return-value]
    replacement = nn.Parameter(first.to(parameter.device), requires_grad)
    if isinstance(replacement, SparseTensor):
        raw.set_name(replacement, name)
    return replacement
