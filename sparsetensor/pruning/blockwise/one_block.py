"""Pruning the layers of one block: building each layer's least-squares problem, and calling its solver."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ...tensor import SparseTensor
from ..budgets import uniform_counts
from ..layouts import WeightLayout, is_computed
from ..selection import even_shares
from ..sparsities import NOfM
from .admm import by_admm
from .layer_problem import Kept, LayerProblem, Solution, by_magnitude, by_wanda
from .moments import MomentCollector, Moments, Needs
from .replay import BlockCall
from .sparsegpt import by_sparsegpt
from .working_copy import WorkingCopy


class Method(NamedTuple):
    """A solver for one matrix, and the input statistics that it needs."""

    solve: Callable[[LayerProblem, Kept], Solution]
    needs: Needs


METHODS = {
    "admm": Method(by_admm, Needs.GRAM_AND_DRIFT),
    "sparsegpt": Method(by_sparsegpt, Needs.GRAM),
    "wanda": Method(by_wanda, Needs.NORMS),
    "magnitude": Method(by_magnitude, Needs.NOTHING),
}


class BlockPruner:
    """Prunes the weights of a working copy.

    Args:
        copy: the block's working copy.
        weights: the model's own parameters, by name. They are not changed.
        layouts: their layouts, by id.

    Attributes:
        masks: the mask of each weight that has been pruned.
        reached: for each weight whose inputs were recorded, one flag per group: whether it received input.
    """

    def __init__(
        self, copy: WorkingCopy, weights: Mapping[str, torch.Tensor], layouts: Mapping[int, WeightLayout]
    ) -> None:
        self._copy, self._weights = copy, weights
        self._layouts = {name: layouts[id(weight)] for name, weight in weights.items()}
        self._watched = {name: layout for name, layout in self._layouts.items() if layout.has_inputs}
        self.masks: dict[str, torch.Tensor] = {}
        self.reached: dict[str, torch.Tensor] = {}

    def prune(
        self,
        sparsity: float | NOfM,
        method: Method,
        calls: Sequence[BlockCall],
        dense_calls: Sequence[BlockCall],
    ) -> None:
        """Prune every weight, except weights whose inputs can be recorded but that no call reaches."""
        for name in self._weights:
            if method.needs is Needs.NOTHING or name not in self._watched:
                self._prune_weight(name, sparsity, method, None)
        if method.needs is Needs.NOTHING or not self._watched:
            return
        collector = MomentCollector(self._copy, self._watched, calls, dense_calls)
        stages = collector.stages(method.needs)
        while stages:
            names = stages.pop(0)
            moments = collector.collect(names, [name for later in stages for name in later], method.needs)
            for name in names:
                self.reached[name] = moments[name].reached
                if self.reached[name].any():
                    self._prune_weight(name, sparsity, method, moments.pop(name))

    def wanda_scores(self, calls: Sequence[BlockCall]) -> list[torch.Tensor]:
        """Return `|weight| * input norm` for each weight that has inputs."""
        if not self._watched:
            return []
        moments = MomentCollector(self._copy, self._watched, calls, calls).collect(
            list(self._watched), [], Needs.NORMS
        )
        matrices = {name: layout.matrices(self._copy.dense[name]) for name, layout in self._watched.items()}
        return [
            matrices[name].abs() * _checked(name, sums).gram.sqrt()[:, None] for name, sums in moments.items()
        ]

    def _prune_weight(
        self, name: str, sparsity: float | NOfM, method: Method, moments: Moments | None
    ) -> None:
        parameter, layout, weight = self._weights[name], self._layouts[name], self._copy.pruned[name]
        matrices = layout.matrices(weight)
        allowed = (
            layout.matrices(parameter.mask().to(weight.device))
            if isinstance(parameter, SparseTensor)
            else None
        )
        if isinstance(sparsity, NOfM):
            shares: Sequence[Kept] = [sparsity] * layout.groups
        else:
            shares = even_shares(uniform_counts({name: weight.shape}, sparsity)[name], layout.groups).tolist()
        moments = None if moments is None else _checked(name, moments)
        values, mask = torch.empty_like(matrices), torch.empty_like(matrices, dtype=torch.bool)
        for group, (matrix, kept) in enumerate(zip(matrices, shares)):
            problem = LayerProblem(
                matrix, torch.ones_like(matrix[0]), allowed=None if allowed is None else allowed[group]
            )
            solve = method.solve
            if moments is None or not moments.reached[group]:
                solve = by_magnitude
            elif is_computed(layout) and method.needs is not Needs.NORMS:
                # The layer computes its weight from this parameter, as under `weight_norm`, so repairing the
                # parameter would not have the intended effect. Fall back on Wanda's mask.
                problem, solve = problem._replace(gram=moments.gram[group].diagonal()), by_wanda
            else:
                drift = None if moments.drift is None else moments.drift[group]
                problem = problem._replace(gram=moments.gram[group], drift=drift)
            values[group], mask[group] = solve(problem, kept)
        weight.copy_(layout.from_matrices(values, weight.shape))
        self.masks[name] = layout.from_matrices(mask, weight.shape)


def _checked(name: str, moments: Moments) -> Moments:
    if not all(sums.isfinite().all() for sums in (moments.gram, moments.drift) if sums is not None):
        raise ValueError(
            f"the inputs of {name!r} hold NaN or infinity. Check the batches and, if the model is in "
            "float16, load it in bfloat16 or float32"
        )
    return moments
