"""From the user's layers to this rank's stage."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from ..base.arguments import check_count
from . import partition, ties
from .grid import Grid
from .layers import Layer, attach, build, check_real


class Assembly(NamedTuple):
    layers: list[nn.Module]
    split: list[int]
    ties: list[ties.Tie]


def check_grid(stages: int, ranks: int, layers: int) -> None:
    check_count(stages, "stages")
    if ranks % stages:
        raise ValueError(
            f"{stages} stages need a multiple of {stages} ranks, not {ranks}: start the script with "
            f"`mpiexec -n {stages}` or `torchrun --nproc-per-node {stages}`"
        )
    if layers < stages:
        raise ValueError(f"{stages} stages need a layer each, but there are {layers}")


def check_loss(loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn must be a function of the output and the targets, not a {type(loss_fn).__name__}"
        )
    if isinstance(loss_fn, nn.Module) and any(parameter.requires_grad for parameter in loss_fn.parameters()):
        raise ValueError("loss_fn has parameters, which no stage would train: move them into a last layer")


def assemble(
    grid: Grid,
    root: nn.Module,
    layers: Mapping[str, Layer],
    split: Sequence[int | str] | None,
    costs: Sequence[float] | None,
    declared_ties: Iterable[Sequence[str]],
    device: torch.device | None,
) -> Assembly:
    """A collective. Builds this rank's layers, and attaches them to `root`."""
    names = list(layers)
    # Only factories draw from the generator. Every rank draws, so that theirs stay in step.
    factories = not all(isinstance(layer, nn.Module) for layer in layers.values())
    seed = grid.broadcast(int(torch.randint(2**62, (), device="cpu")) if factories else 0)

    def built(index: int) -> nn.Module:
        return build(names[index], layers[names[index]], seed + index)

    if split is None and costs is None and grid.stages > 1:
        with grid.agreement() as measured:  # Each rank builds a few, one at a time.
            for index in range(grid.rank, len(names), grid.channel.size):
                measured[names[index]] = partition.cost_of(built(index), grid.channel.device.type == "cpu")
        costs = [measured[name] for name in names]
    with grid.agreement() as facts:
        starts = [0, *_starts(names, grid.stages, split, costs), len(names)]
        stage_of = {
            name: stage for stage in range(grid.stages) for name in names[starts[stage] : starts[stage + 1]]
        }
        tied = ties.find(layers, declared_ties, stage_of)
        facts.update({"split": starts[1:-1], "ties": [tie.names for tie in tied]})
        own = {names[index]: built(index) for index in range(starts[grid.stage], starts[grid.stage + 1])}
        for name, layer in own.items():
            check_real(name, layer)
            if hasattr(root, part := name.partition(".")[0]) and part not in dict(root.named_children()):
                raise ValueError(f"a layer cannot be called {name!r}, since a Pipeline has that attribute")
            attach(root, name, layer if device is None else layer.to(device))
    ties.synchronise(grid, root, tied)
    return Assembly(list(own.values()), starts[1:-1], tied)


def _starts(
    names: list[str], stages: int, split: Sequence[int | str] | None, costs: Sequence[float] | None
) -> list[int]:
    if split is not None and costs is not None:
        raise ValueError("pass split or costs, not both")
    if split is None:
        costs = [1] * len(names) if costs is None else list(costs)
        if len(costs) != len(names) or not all(0 <= cost < math.inf for cost in costs):
            raise ValueError(f"costs must be {len(names)} numbers, one for each layer, and none negative")
        return partition.balance(costs, stages)
    starts: list[Any] = [names.index(start) if start in names else start for start in split]  # type: ignore[arg-type]
    edges = [0, *starts, len(names)]
    if len(starts) != stages - 1 or not all(type(b) is int and a < b for a, b in pairwise(edges)):
        raise ValueError(
            f"split must give the first layer of each of the {stages - 1} stages after the first, in order, "
            f"by name or by an index from 1 to {len(names) - 1}, not {split!r}"
        )
    return starts
