"""Turning scores into a mask: under a budget, with an equal count per output row, or in an n:m pattern."""

import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import cast

import torch

from ..base import text
from ..compat.callers import users_line
from ..errors import SparsityWarning
from ..tensor import SparseTensor
from .budgets import Quota, Ranking, keep_best, layer_counts, shapes_of
from .layouts import Kind, WeightLayout
from .selection import even_shares, keep_highest, keep_highest_in_rows, key_dtype_for, sort_keys
from .sparsities import NOfM

Mask = dict[str, torch.Tensor]
# Computes the named weight's scores, as a plain or packed tensor of its shape. Signs are ignored.
Scorer = Callable[[str], torch.Tensor]


def choose_mask(
    weights: Mapping[str, torch.Tensor],
    layouts: Mapping[int, WeightLayout],
    scores_of: Scorer,
    quota: Quota | NOfM,
    *,
    ranked_apart: Container[str] = (),
) -> Mask:
    """Return a mask that keeps the highest scores, and nothing that is pruned already.

    Fused experts that are named in `ranked_apart` have scores that do not compare across experts, so each
    expert gets an equal share.
    """
    if isinstance(quota, NOfM):
        for name, weight in weights.items():
            quota.check_fits(name, weight.shape[layouts[id(weight)].input_dim])
    elif quota.budget == "global":
        return clear_already_pruned(weights, mask_by_scores(weights, scores_of, quota))
    counts = {} if isinstance(quota, NOfM) else layer_counts(shapes_of(weights), quota)

    def mask_of(name: str, weight: torch.Tensor) -> torch.Tensor:
        layout, keys = layouts[id(weight)], _weight_keys(name, weight, scores_of, key_dtype_for([weight]))
        by_experts = layout.kind is Kind.EXPERTS and name in ranked_apart
        if isinstance(quota, Quota) and quota.budget != "row" and not by_experts:
            return keep_highest(keys, counts[name]).view(weight.shape)
        keys = layout.matrices(keys.view(weight.shape))
        if isinstance(quota, NOfM):
            keep = keep_highest_in_rows(keys.reshape(-1, quota.m), quota.n)
        else:
            rows = keys.flatten(0, 1) if quota.budget == "row" else keys.flatten(1)
            keep = keep_highest_in_rows(rows, even_shares(counts[name], len(rows))[:, None])
        return layout.from_matrices(keep, weight.shape)

    return clear_already_pruned(weights, {name: mask_of(name, weight) for name, weight in weights.items()})


def mask_by_scores(weights: Mapping[str, torch.Tensor], scores_of: Scorer, quota: Quota) -> Mask:
    """Return a mask with exactly the quota's count. Entries that are pruned already are kept last."""
    key_dtype = key_dtype_for(weights.values())

    def keys_of(name: str) -> torch.Tensor:
        return _weight_keys(name, weights[name], scores_of, key_dtype)

    ranking = Ranking(shapes_of(weights), keys_of, key_dtype)
    return {name: keep.view(weights[name].shape) for name, keep in keep_best(ranking, quota)}


def clear_already_pruned(weights: Mapping[str, torch.Tensor], mask: Mask) -> Mask:
    """Clear the already pruned entries from the mask, in place, and warn if the mask kept any of them."""
    sparser = {}
    for name, weight in weights.items():
        for keep, pruned in _chunks_with_pruned_mask(mask[name], weight):
            if pruned.logical_and_(keep).any():
                keep.logical_xor_(pruned)
                sparser[name] = True
    if sparser:
        warn_of_sparser(list(sparser))
    return mask


def warn_of_sparser(names: list[str]) -> None:
    warnings.warn(
        f"weights that are pruned already stay pruned, so the mask keeps fewer than were asked for in "
        f"{text.some_names(names)}. To let them come back as zeros, call sparsetensor.densify(model) first",
        SparsityWarning,
        stacklevel=users_line().stack_level,
    )


@torch.no_grad()
def _weight_keys(name: str, weight: torch.Tensor, scores_of: Scorer, key_dtype: torch.dtype) -> torch.Tensor:
    """Return the weight's flat sort keys. Entries that are already pruned rank lowest, below a kept zero."""
    keys = sort_keys(scores_of(name), key_dtype, f"the score of parameter {name!r}").add_(1)
    for rows, pruned in _chunks_with_pruned_mask(keys.view(weight.shape), weight):
        rows.masked_fill_(pruned, 0)
    return keys


def _chunks_with_pruned_mask(
    tensor: torch.Tensor, weight: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield chunks of `tensor`'s rows, each with a mask of the packed weight's pruned entries in that chunk.

    `tensor` has the weight's shape. Chunking avoids building the whole mask. A plain weight yields nothing.
    """
    if isinstance(weight, SparseTensor) and weight.numel():
        pieces = min(32, weight.numel() // 2**20 + 1)
        for rows, weight_rows in zip(tensor.chunk(pieces), weight.detach().chunk(pieces)):
            yield rows, cast(SparseTensor, weight_rows).mask().logical_not_()
