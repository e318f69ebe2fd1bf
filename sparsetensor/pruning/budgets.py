"""Budgets: the rules that decide how many weights each layer keeps for a given overall sparsity."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch

from ..compat.callers import users_line
from ..errors import SparsityWarning
from .model_weights import ModelWeights
from .selection import DIGITS, count_digits, find_threshold

Budget = Literal["global", "uniform", "erk"]
BUDGETS = ("global", "uniform", "erk")
# A function that takes a weight's name and returns flat sort keys for this rank's part of that weight. Sort
# keys are integers that are ordered like the pruning scores (`selection.py`). The function computes them anew
# on each call, so that only one weight's keys are in memory at a time. It may leave out pruned entries.
KeyReader = Callable[[str], torch.Tensor]


class Quota(NamedTuple):
    """The overall sparsity, and the budget that divides the kept weights among the layers."""

    sparsity: float
    budget: Budget | Literal["row"]


def kept_counts(weights: ModelWeights, own_keys: KeyReader, quota: Quota) -> dict[str, int]:
    """Return how many entries each weight keeps. Only the global budget reads the keys, as a collective."""
    if quota.budget == "global":
        return _global_counts(weights, own_keys, quota.sparsity)
    return layer_counts(weights.shapes, quota)


def key_dtype_of(weights: ModelWeights) -> torch.dtype:
    """Return the dtype of sort keys that compare across these weights."""
    return torch.int64 if torch.float64 in weights.dtypes else torch.int32


def layer_counts(shapes: Mapping[str, torch.Size], quota: Quota) -> dict[str, int]:
    """Return how many weights each layer keeps, for a budget that does not depend on the scores."""
    return (_erk_counts if quota.budget == "erk" else uniform_counts)(shapes, quota.sparsity)


def _kept_count(size: int, sparsity: float) -> int:
    return size - round(sparsity * size)


def _fewest_kept(size: int, sparsity: float) -> int:
    """Return the fewest entries that a layer may keep: 1, or 0 if the layer is empty or the sparsity is 1."""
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


def _global_counts(weights: ModelWeights, own_keys: KeyReader, sparsity: float) -> dict[str, int]:
    """Apply one threshold to all layers.

    A layer that would lose every weight is spared: it keeps a tenth of its uniform share, and the threshold
    is found again for the others.
    """
    shapes = weights.shapes
    lengths = weights.totals_by_name(lambda name: [len(own_keys(name))], length=1)
    competing = {name: length for name, (length,) in lengths.items()}
    total_kept = _kept_count(sum(shape.numel() for shape in shapes.values()), sparsity)
    spared: dict[str, int] = {}
    while True:
        counts = _highest_counts(weights, own_keys, competing, max(0, total_kept - sum(spared.values())))
        emptied = [name for name in competing if _fewest_kept(competing[name], sparsity) and not counts[name]]
        if not emptied:
            break
        for name in emptied:
            spared[name] = math.ceil(shapes[name].numel() * (1 - sparsity) / 10)
            del competing[name]
    if spared:
        stacklevel = users_line().stack_level
        warnings.warn(
            f"budget='global' would leave no weight of {', '.join(map(repr, spared))}, so each keeps "
            "a tenth of its share. The layers' scales differ: budget='uniform' or 'erk' is likely to train "
            "better",
            SparsityWarning,
            stacklevel=stacklevel,
        )
    return counts | spared


def _highest_counts(
    weights: ModelWeights, own_keys: KeyReader, lengths: Mapping[str, int], kept: int
) -> dict[str, int]:
    """Return how many of the `kept` highest keys each layer has. `lengths` gives the layers and their sizes.

    The ranks exchange only histograms and counts. Among equal keys, those of earlier layers are dropped
    first.
    """

    def histogram_of(prefix: int, shift: int) -> torch.Tensor:
        def add(name: str, histogram: torch.Tensor) -> None:
            if name in lengths:
                histogram += count_digits(own_keys(name), prefix, shift)

        return weights.total((DIGITS,), add)

    dropped = max(0, sum(lengths.values()) - kept)
    threshold, ties_to_drop = find_threshold(histogram_of, dropped, key_dtype_of(weights))

    def above_and_tied(name: str) -> list[int]:
        keys = own_keys(name)
        return [int((keys > threshold).count_nonzero()), int((keys == threshold).count_nonzero())]

    counts = {}
    for name, (above, tied) in weights.totals_by_name(above_and_tied, length=2).items():
        if name in lengths:
            counts[name] = above + max(0, tied - ties_to_drop)
            ties_to_drop = max(0, ties_to_drop - tied)
    return counts
