"""Budgets: the rules that decide how many weights each layer keeps for a given overall sparsity."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import nn

from ..base.arguments import check_choice
from ..compat.callers import users_line
from ..errors import SparsityWarning
from ..model.distributed_module import DistributedModule
from .selection import drop_lowest, keep_highest

Budget = Literal["global", "uniform", "erk"]
BUDGETS = ("global", "uniform", "erk")


class Quota(NamedTuple):
    """The overall sparsity, and the budget that divides the kept weights among the layers."""

    sparsity: float
    budget: Budget | Literal["row"]


class Ranking(NamedTuple):
    """The order in which the weights of several layers are pruned, lowest sort key first.

    Attributes:
        shapes: each layer's dense shape, by name.
        keys_of: computes the named layer's flat sort keys. It may leave out entries that are pruned already.
        key_dtype: the dtype of all those keys.
    """

    shapes: Mapping[str, torch.Size]
    keys_of: Callable[[str], torch.Tensor]
    key_dtype: torch.dtype


def check_budget(budget: str, model: nn.Module) -> None:
    """Raise unless `budget` names a rule that can be applied to this model."""
    check_choice(budget, "budget", BUDGETS)
    if isinstance(model, DistributedModule) and budget != "uniform":
        raise ValueError(
            f"budget={budget!r} compares all layers, and a Pipeline's rank has only some: pass "
            "budget='uniform', or prune the model before it goes into the Pipeline"
        )


def shapes_of(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def keep_best(ranking: Ranking, quota: Quota) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each layer's name, with a flat mask over its sort keys that is true where a weight stays."""
    if quota.budget == "global":
        yield from _keep_best_across_layers(ranking, quota.sparsity)
        return
    for name, count in layer_counts(ranking.shapes, quota).items():
        yield name, keep_highest(ranking.keys_of(name), count)


def layer_counts(shapes: Mapping[str, torch.Size], quota: Quota) -> dict[str, int]:
    """Return how many weights each layer keeps, for a budget that does not depend on the scores."""
    return (_erk_counts if quota.budget == "erk" else uniform_counts)(shapes, quota.sparsity)


def _kept_count(size: int, sparsity: float) -> int:
    return size - round(sparsity * size)


def _fewest_kept(size: int, sparsity: float) -> int:
    """Below a sparsity of 1, every layer that has a weight keeps one."""
    return min(size, int(sparsity < 1))


def uniform_counts(shapes: Mapping[str, torch.Size], sparsity: float) -> dict[str, int]:
    """Return how many weights each layer keeps if all have this sparsity."""
    sizes = {name: shape.numel() for name, shape in shapes.items()}
    return {name: max(_kept_count(n, sparsity), _fewest_kept(n, sparsity)) for name, n in sizes.items()}


def _erk_counts(shapes: Mapping[str, torch.Size], sparsity: float) -> dict[str, int]:
    """Return how many weights each layer keeps under the Erdős-Rényi-Kernel (ERK) rule.

    Beyond its minimum, a layer's count is proportional to the sum of its dimensions. The layers that would
    become dense first are handled first, so that their excess goes to the other layers.
    """
    sizes = {name: shape.numel() for name, shape in shapes.items()}
    counts = {name: _fewest_kept(size, sparsity) for name, size in sizes.items()}
    dimension_sums = {name: sum(shape) for name, shape in shapes.items() if sizes[name]}
    unassigned = max(0, _kept_count(sum(sizes.values()), sparsity) - sum(counts.values()))
    remaining_sum = sum(dimension_sums.values())
    for name in sorted(dimension_sums, key=lambda n: (sizes[n] - counts[n]) / dimension_sums[n]):
        share = min(round(unassigned * dimension_sums[name] / remaining_sum), sizes[name] - counts[name])
        counts[name] += share
        unassigned -= share
        remaining_sum -= dimension_sums[name]
    return counts


def _keep_best_across_layers(ranking: Ranking, sparsity: float) -> Iterator[tuple[str, torch.Tensor]]:
    """Apply one threshold to all layers.

    A layer that would lose every weight is spared: it keeps a tenth of its uniform share, and the threshold
    is found again for the others.
    """
    shapes, keys_of, key_dtype = ranking
    lengths = {name: len(keys_of(name)) for name in shapes}
    total_kept = _kept_count(sum(shape.numel() for shape in shapes.values()), sparsity)
    spared: dict[str, int] = {}
    while True:
        names = [name for name in shapes if name not in spared]
        dropped = max(0, sum(lengths[name] for name in names) - max(0, total_kept - sum(spared.values())))
        masks = dict(zip(names, drop_lowest([partial(keys_of, name) for name in names], dropped, key_dtype)))
        emptied = [name for name in names if _fewest_kept(lengths[name], sparsity) and not masks[name].any()]
        if not emptied:
            break
        spared.update({name: math.ceil(shapes[name].numel() * (1 - sparsity) / 10) for name in emptied})
    if spared:
        stacklevel = users_line().stack_level
        warnings.warn(
            f"budget='global' would leave no weight of {', '.join(map(repr, spared))}, so each keeps "
            "a tenth of its share. The layers' scales differ: budget='uniform' or 'erk' is likely to train "
            "better",
            SparsityWarning,
            stacklevel=stacklevel,
        )
    for name in shapes:
        yield name, keep_highest(keys_of(name), spared[name]) if name in spared else masks.pop(name)
