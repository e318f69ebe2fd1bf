"""From each weight's scores to a mask: under a budget, for each output, or n of every m."""

import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import cast

import torch

from ..base import text
from ..compat.callers import users_line
from ..errors import SparsityWarning
from ..tensor import SparseTensor
from .budgets import Quota, Ranking, keep_best, layer_counts, shapes_of
from .layouts import Kind, Layout
from .selection import even_shares, keep_highest, keep_highest_in_rows, key_dtype_for, sort_keys
from .sparsities import NOfM

Mask = dict[str, torch.Tensor]
# Computes the named weight's scores, in its shape, plain or packed. Only their magnitudes count.
Scorer = Callable[[str], torch.Tensor]


def choose_mask(
    weights: Mapping[str, torch.Tensor],
    layouts: Mapping[int, Layout],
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
        return reviving_nothing(weights, mask_by_scores(weights, scores_of, quota))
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

    return reviving_nothing(weights, {name: mask_of(name, weight) for name, weight in weights.items()})


def mask_by_scores(weights: Mapping[str, torch.Tensor], scores_of: Scorer, quota: Quota) -> Mask:
    """Return a mask with exactly the quota's count. Entries that are pruned already are kept last."""
    key_dtype = key_dtype_for(weights.values())

    def keys_of(name: str) -> torch.Tensor:
        return _weight_keys(name, weights[name], scores_of, key_dtype)

    ranking = Ranking(shapes_of(weights), keys_of, key_dtype)
    return {name: keep.view(weights[name].shape) for name, keep in keep_best(ranking, quota)}


def reviving_nothing(weights: Mapping[str, torch.Tensor], mask: Mask) -> Mask:
    """Take the entries that are pruned already out of the mask, in place, and warn if there are any."""
    sparser = {}
    for name, weight in weights.items():
        for keep, pruned in _beside_pruned(mask[name], weight):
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
    """Return the weight's flat sort keys. Entries that are pruned already come lowest, below a kept zero."""
    keys = sort_keys(scores_of(name), key_dtype, f"the score of parameter {name!r}").add_(1)
    for rows, pruned in _beside_pruned(keys.view(weight.shape), weight):
        rows.masked_fill_(pruned, 0)
    return keys


def _beside_pruned(tensor: torch.Tensor, weight: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield rows of a tensor of the weight's shape, with where the weight is pruned there, if it is packed.

    They come in pieces, so that the whole mask is never held.
    """
    if isinstance(weight, SparseTensor) and weight.numel():
        pieces = min(32, weight.numel() // 2**20 + 1)
        for rows, weight_rows in zip(tensor.chunk(pieces), weight.detach().chunk(pieces)):
            yield rows, cast(SparseTensor, weight_rows).mask().logical_not_()
