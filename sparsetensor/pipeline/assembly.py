"""Assembling this rank's stage from the user's layers."""

import dataclasses
import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from ..base import staging
from . import partition, ties
from .grid import Grid
from .layers import Layer, attach, build, check_materialised
from .meshes import check_shards
from .options import PipelineOptions
from .placement import Placement, device_of, place


class Assembly(NamedTuple):
    """This rank's layers, the first layer of each later stage, the whole model's ties, and the device."""

    layers: list[nn.Module]
    split: list[int]
    ties: list[ties.Tie]
    placement: Placement


def check_layer_count(layers: int, stages: int) -> None:
    if layers < stages:
        raise ValueError(f"{stages} stages need a layer each, but there are {layers}")


def check_loss(loss_fn: object) -> None:
    """Raise unless `loss_fn` can be called and has nothing to train."""
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn must be a function of the output and the targets, not a {type(loss_fn).__name__}"
        )
    if isinstance(loss_fn, nn.Module) and any(parameter.requires_grad for parameter in loss_fn.parameters()):
        raise ValueError("loss_fn has parameters, which no stage would train: move them into a last layer")


def assemble(grid: Grid, root: nn.Module, layers: Mapping[str, Layer], options: PipelineOptions) -> Assembly:
    """Choose the stages, build this rank's layers and attach them to `root`. This is a collective."""
    names = list(layers)
    staging.select(grid.channel.device)  # A factory may build on "cuda".
    # A seed is drawn only if there are factories. Every rank draws it, so that the ranks' generators stay in
    # sync.
    factories = not all(isinstance(layer, nn.Module) for layer in layers.values())
    seed = grid.broadcast(int(torch.randint(2**62, (), device="cpu")) if factories else 0)

    def built(index: int) -> nn.Module:
        return build(names[index], layers[names[index]], seed + index)

    def cost(layer: nn.Module) -> float:
        device = options.device or device_of([layer])
        return partition.cost_of(layer, on_cpu=device is None or device.type == "cpu")

    if options.split is None and options.costs is None and grid.stages > 1:
        # To measure the costs, each rank builds a few of the layers, one at a time.
        with grid.agreement() as measured:
            # The shards of a stage build the same layers, since a factory may shard its layer over them.
            first = grid.replica * grid.stages + grid.stage
            for index in range(first, len(names), grid.replicas * grid.stages):
                own_cost = cost(built(index))
                measured.update({names[index]: own_cost} if grid.shard == 0 else {})
        options = dataclasses.replace(options, costs=[measured[name] for name in names])
    with grid.agreement() as facts:
        starts = [0, *_stage_starts(names, options), len(names)]
        stage_of = {
            name: stage for stage in range(grid.stages) for name in names[starts[stage] : starts[stage + 1]]
        }
        tied = ties.find(layers, options.ties, stage_of)
        facts.update({"split": starts[1:-1], "ties": [tie.names for tie in tied]})
        own = {names[index]: built(index) for index in range(starts[grid.stage], starts[grid.stage + 1])}
        for name, layer in own.items():
            check_materialised(name, layer)
            check_shards(grid, name, layer)
            if hasattr(root, part := name.partition(".")[0]) and part not in dict(root.named_children()):
                raise ValueError(f"a layer cannot be called {name!r}, since a Pipeline has that attribute")
            attach(root, name, layer if options.device is None else layer.to(options.device))
    placement = place(grid, options.device or device_of(own.values()))
    ties.synchronise(grid, root, tied)
    return Assembly(list(own.values()), starts[1:-1], tied, placement)


def _stage_starts(names: list[str], options: PipelineOptions) -> list[int]:
    """Return the index of the first layer of each stage after the first, from the split or the costs."""
    stages, split = options.stages, options.split
    if split is None:
        costs = [1] * len(names) if options.costs is None else list(options.costs)
        if len(costs) != len(names) or not all(0 <= cost < math.inf for cost in costs):
            raise ValueError(f"costs must be {len(names)} numbers, one for each layer, and none negative")
        return partition.balance(costs, stages)
    given = [names.index(start) if isinstance(start, str) and start in names else start for start in split]
    starts = [start for start in given if type(start) is int]
    in_order = all(a < b for a, b in pairwise([0, *starts, len(names)]))
    if not (len(starts) == len(given) == stages - 1 and in_order):
        raise ValueError(
            f"split must give the first layer of each of the {stages - 1} stages after the first, in order, "
            f"by name or by an index from 1 to {len(names) - 1}, not {split!r}"
        )
    return starts
