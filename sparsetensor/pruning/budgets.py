"""Sharing the kept weights out among layers, and keeping each layer's best."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal

import torch
from torch import nn

from ..base.arguments import check_choice
from ..compat.callers import users_frame
from ..errors import SparsityWarning
from ..model.distributed_module import DistributedModule
from .selection import drop_lowest

Budget = Literal["global", "uniform", "erk"]
BUDGETS = ("global", "uniform", "erk")
Shapes = Mapping[str, torch.Size]


def check_budget(budget: str, model: nn.Module) -> None:
    check_choice(budget, "budget", BUDGETS)
    if isinstance(model, DistributedModule) and budget != "uniform":
        raise ValueError(
            f"budget={budget!r} compares all layers, and a Pipeline's rank has only some: pass "
            "budget='uniform', or prune the model before it goes into the Pipeline"
        )


def best(
    shapes: Shapes, ranks: Callable[[str], torch.Tensor], sparsity: float, budget: Budget, wide: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each layer's name, and which of its `ranks` stay. They may leave out entries that are pruned."""
    counts = {} if budget == "global" else layer_counts(shapes, sparsity, budget)
    if budget == "global":
        yield from _globally(shapes, ranks, sparsity, wide)
    for name, count in counts.items():
        yield name, highest(ranks(name), count, wide)


def highest(ranks: torch.Tensor, count: int, wide: bool) -> torch.Tensor:
    return next(drop_lowest([lambda: ranks], max(0, len(ranks) - count), wide))


def _kept(size: int, sparsity: float) -> int:
    return size - round(sparsity * size)


def _fewest(size: int, sparsity: float) -> int:
    return min(size, int(sparsity < 1))


def layer_counts(shapes: Shapes, sparsity: float, budget: Budget) -> dict[str, int]:
    sizes = {name: shape.numel() for name, shape in shapes.items()}
    if budget == "uniform":
        return {name: max(_kept(size, sparsity), _fewest(size, sparsity)) for name, size in sizes.items()}
    # Erdős-Rényi-Kernel: beyond its fewest, a layer's count follows the sum of its dimensions, up to dense.
    counts = {name: _fewest(size, sparsity) for name, size in sizes.items()}
    left = max(0, _kept(sum(sizes.values()), sparsity) - sum(counts.values()))
    growing = sorted(
        (name for name in sizes if sizes[name]), key=lambda n: (sizes[n] - counts[n]) / sum(shapes[n])
    )
    claims = sum(sum(shapes[name]) for name in growing)
    for name in growing:
        share = min(round(left * sum(shapes[name]) / claims), sizes[name] - counts[name])
        counts[name], left, claims = counts[name] + share, left - share, claims - sum(shapes[name])
    return counts


def _globally(
    shapes: Shapes, ranks: Callable[[str], torch.Tensor], sparsity: float, wide: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """A layer that would lose everything is taken out of the contest, with a tenth of its uniform share."""
    lengths = {name: len(ranks(name)) for name in shapes}
    total = _kept(sum(shape.numel() for shape in shapes.values()), sparsity)
    rescued: dict[str, int] = {}
    while True:
        names = [name for name in shapes if name not in rescued]
        count = sum(lengths[name] for name in names) - max(0, total - sum(rescued.values()))
        keeps = dict(zip(names, drop_lowest([partial(ranks, name) for name in names], max(0, count), wide)))
        emptied = [name for name in names if _fewest(lengths[name], sparsity) and not keeps[name].any()]
        if not emptied:
            break
        rescued.update({name: math.ceil(shapes[name].numel() * (1 - sparsity) / 10) for name in emptied})
    if rescued:
        warnings.warn(
            f"budget='global' would leave no weight of {', '.join(map(repr, rescued))}, so each keeps "
            "a tenth of its share. The layers' scales differ: budget='uniform' or 'erk' is likely to train "
            "better",
            SparsityWarning,
            stacklevel=users_frame()[0],
        )
    for name in shapes:
        yield name, highest(ranks(name), rescued[name], wide) if name in rescued else keeps.pop(name)
