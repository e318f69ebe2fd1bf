"""Turning scores into a mask: under a budget, with an equal count per output row, or in an n:m pattern."""

import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple, cast

import torch

from ..base import text
from ..compat.callers import users_line
from ..errors import SparsityWarning
from ..model import sharded
from ..tensor import SparseTensor
from .budgets import Quota, kept_counts, key_dtype_of
from .layouts import Kind, WeightLayout
from .model_weights import ModelWeights
from .selection import even_shares, keep_highest, keep_highest_in_rows, sort_keys
from .sparsities import NOfM

Mask = dict[str, torch.Tensor]


class Scores(NamedTuple):
    """The scores by which weights are ranked. Their signs are ignored.

    Attributes:
        weights: the weights.
        whole: takes a weight's name and the whole weight, and returns scores of its shape, plain or packed.
        own: takes a weight's name, and returns the scores of this rank's part of a weight that is sharded but
            not packed. It is optional, and saves gathering the weight for a global budget.
    """

    weights: ModelWeights
    whole: Callable[[str, torch.Tensor], torch.Tensor]
    own: Callable[[str], torch.Tensor] | None = None

    @staticmethod
    def magnitudes(weights: ModelWeights) -> "Scores":
        return Scores(weights, lambda name, weight: weight, lambda name: weights.own[name].own_values())

    def counts(self, quota: Quota) -> dict[str, int]:
        """Return how many entries each weight keeps."""
        return kept_counts(self.weights, self._own_keys, quota)

    def keys(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return a whole weight's flat sort keys. Entries that are pruned rank lowest, below a kept zero."""
        keys = self._keys(name, self.whole(name, weight))
        for rows, pruned in _chunks_with_pruned_mask(keys.view(weight.shape), weight):
            rows.masked_fill_(pruned, 0)
        return keys

    def _own_keys(self, name: str) -> torch.Tensor:
        weight = self.weights.own[name]
        if self.own is not None and weight.groups and not weight.is_packed:
            return self._keys(name, self.own(name))
        return sharded.local_part(weight.divide(self.keys(name, weight.gathered())))

    def _keys(self, name: str, scores: torch.Tensor) -> torch.Tensor:
        return sort_keys(scores, key_dtype_of(self.weights), f"the score of parameter {name!r}").add_(1)


@torch.no_grad()
def choose_mask(
    scores: Scores,
    layouts: Mapping[int, WeightLayout],
    quota: Quota | NOfM,
    *,
    ranked_apart: Container[str] = (),
) -> Mask:
    """Return a mask for this rank's weights that keeps the highest scores. Pruned entries stay pruned.

    Fused experts that are named in `ranked_apart` have scores that do not compare across experts, so each
    expert gets an equal share.
    """
    weights = scores.weights
    if isinstance(quota, NOfM):
        for name, weight in weights.own.items():
            quota.check_fits(name, weight.shape[layouts[id(weight.parameter)].input_dim])
    counts = {} if isinstance(quota, NOfM) else scores.counts(quota)

    def mask_of(name: str, weight: torch.Tensor) -> torch.Tensor:
        layout, keys = layouts[id(weights.own[name].parameter)], scores.keys(name, weight)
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

    return {
        weights.own[name].name: weights.own[name].divide(keep) for name, keep in new_masks(weights, mask_of)
    }


def new_masks(
    weights: ModelWeights, mask_of: Callable[[str, torch.Tensor], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and the whole mask of each of this rank's weights, without what is pruned already.

    `mask_of` takes a name and the whole weight. If a mask kept pruned entries, this warns at the end.
    """
    sparser = {}
    for name, own in weights.own.items():
        mask = mask_of(name, weight := own.gathered())
        for keep, pruned in _chunks_with_pruned_mask(mask, weight):
            if pruned.logical_and_(keep).any():
                keep.logical_xor_(pruned)
                sparser[name] = True
        del weight
        yield name, mask
    if sparser:
        warn_of_sparser(list(sparser))


def warn_of_sparser(names: list[str]) -> None:
    warnings.warn(
        f"weights that are pruned already stay pruned, so the mask keeps fewer than were asked for in "
        f"{text.some_names(names)}. To let them come back as zeros, call sparsetensor.densify(model) first",
        SparsityWarning,
        stacklevel=users_line().stack_level,
    )


def _chunks_with_pruned_mask(
    tensor: torch.Tensor, weight: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield chunks of `tensor`'s rows, each with a mask of the packed weight's pruned entries in that chunk.

    `tensor` has the weight's shape. Chunking avoids building the whole mask. A plain weight yields nothing.
    """
    if isinstance(weight, SparseTensor) and weight.numel():
        chunks = min(32, weight.numel() // 2**20 + 1)
        for rows, weight_rows in zip(tensor.chunk(chunks), weight.detach().chunk(chunks)):
            yield rows, cast(SparseTensor, weight_rows).mask().logical_not_()
