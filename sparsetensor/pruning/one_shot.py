"""Masks computed once, from the model as it is."""

import warnings
from functools import partial
from numbers import Real
from typing import Literal

import torch
from torch import nn

from .. import sharded
from ..errors import SparsityWarning
from ..swapping import check_model
from ..tensor import SparseTensor
from ..tensor.packing import check_packable
from .selection import drop_lowest, ranks_of


@torch.no_grad()
def magnitude(
    model: nn.Module, sparsity: float, *, budget: Literal["global", "uniform"] = "global"
) -> dict[str, torch.Tensor]:
    """A mask that prunes the weights of smallest magnitude, for every parameter of two or more dimensions.

    Exactly `round(sparsity * n)` of n weights are pruned. Of equal magnitudes, entries that are already
    pruned go first, and then the earlier ones.

    Args:
        sparsity: the fraction to prune, from 0 to 1.
        budget: "global" compares weights across all layers; "uniform" prunes that fraction of each layer.
    """
    if isinstance(sparsity, bool) or not isinstance(sparsity, Real) or not 0 <= sparsity <= 1:
        raise ValueError(
            f"sparsity is the fraction to prune, a number from 0 to 1 (0.9 for 90%), not {sparsity!r}"
        )
    if budget not in ("global", "uniform"):
        raise ValueError(f"budget must be 'global' or 'uniform' (per layer), not {budget!r}")
    weights = _prunable(model)
    mask = {}
    for names in [list(weights)] if budget == "global" else [[name] for name in weights]:
        wide = any(weights[name].dtype == torch.float64 for name in names)
        layers = [partial(_magnitude_ranks, name, weights[name], wide) for name in names]
        count = round(sparsity * sum(weights[name].numel() for name in names))
        for name, keep in zip(names, drop_lowest(layers, count, wide)):
            mask[name] = keep.view(weights[name].shape)
    emptied = [name for name, keep in mask.items() if keep.numel() and not keep.any()]
    if emptied and sparsity < 1:
        advice = "; budget='uniform' prunes each layer by the same fraction" if budget == "global" else ""
        message = f"this mask keeps no weight of {', '.join(map(repr, emptied))}{advice}"
        warnings.warn(message, SparsityWarning, stacklevel=3)
    return mask


def _prunable(model: nn.Module) -> dict[str, torch.Tensor]:
    check_model(model)
    sharded.refuse(model, "prune it first")
    weights: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is lazy and has no values yet: run one forward pass first")
        if parameter.dim() >= 2 and parameter.is_floating_point():
            check_packable(parameter, f"parameter {name!r}")
            weights[name] = parameter
    if not weights:
        raise ValueError("the model has no floating-point parameter of two or more dimensions to prune")
    return weights


def _magnitude_ranks(name: str, weight: torch.Tensor, wide: bool) -> torch.Tensor:
    scores = weight.to_dense().abs()
    if scores.isnan().any():
        raise ValueError(f"parameter {name!r} holds NaN, so its weights cannot be ranked")
    # One up for each entry still kept, so that a kept zero outlasts a pruned one.
    return ranks_of(scores, wide).add_(weight.mask().reshape(-1) if isinstance(weight, SparseTensor) else 1)
