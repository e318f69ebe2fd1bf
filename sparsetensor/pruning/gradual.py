"""`Gradual`: magnitude pruning whose sparsity rises during training."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..base.arguments import check_count, check_fraction
from ..errors import SparsityWarning
from ..model.convert import sparsify
from ..tensor import SparseTensor, raw
from .budgets import Budget, Quota, Ranking, check_budget, keep_best, shapes_of
from .schedule import Schedule, apply_pattern
from .selection import key_dtype_for, sort_keys
from .weights import Selectors, prunable_weights


class Gradual(Schedule):
    """Prunes the smallest weights during training, on Zhu and Gupta's cubic schedule.

    Call `step(optimizer)` after each optimizer step. A pruned weight is never regrown. Updates rank only the
    packed values, so they need no dense copy of a weight.

    Args:
        model: the model. It is packed immediately, so create the pruner before DDP or `torch.compile` wraps
            it.
        sparsity: the fraction that is pruned from step `end` on.
        end: the step of the last update. Steps are calls of `step`.
        start: the step of the first update.
        every: the number of steps between updates.
        initial: the sparsity at step `start`.
        budget: how layers share the kept weights, as for `magnitude`.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Example:
        >>> model = nn.Linear(10, 10)
        >>> pruner = st.pruning.Gradual(model, 0.9, end=6, every=2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> for _ in range(8):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(4, 10)).square().mean().backward()
        ...     optimizer.step()
        ...     if pruner.step(optimizer):
        ...         print(pruner.steps, model.weight.nnz)
        2 37
        4 13
        6 10
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: float,
        *,
        end: int,
        start: int = 0,
        every: int = 100,
        initial: float = 0.0,
        budget: Budget = "uniform",
        include: Selectors = None,
        exclude: Selectors = None,
    ) -> None:
        check_fraction(sparsity)
        check_fraction(initial, "initial")
        if initial > sparsity:
            raise ValueError(f"initial is {initial}, above the final sparsity of {sparsity}")
        check_count(start, "start", least=0)
        check_count(end, "end", least=max(1, start))
        check_count(every, "every")
        check_budget(budget, model)
        weights = prunable_weights(model, include, exclude)
        _pack_unpruned(model, weights)
        super().__init__(model, weights)
        self._initial, self._final, self._budget = float(initial), float(sparsity), budget
        self._start, self._end, self._every = start, end, every

    def _is_due(self, step: int) -> bool:
        regular = self._start <= step < self._end and (step - self._start) % self._every == 0
        # There is no step 0, so an initial sparsity that is due there comes at step 1.
        return regular or step == self._end or (step == 1 and self._start == 0 and self._initial > 0)

    def _warn_if_unfinished(self, steps: float, event: str = "training ends") -> None:
        if 0 < steps < self._end:
            warnings.warn(
                f"{event} at step {steps}, but Gradual reaches its sparsity of {self._final:g} only at step "
                f"{self._end}. Its `end` counts optimizer steps",
                SparsityWarning,
                stacklevel=2,
            )

    def _has_pruned(self) -> bool:
        return any(self._is_due(step) and self._sparsity_at(step) > 0 for step in range(1, self._steps + 1))

    def _sparsity_at(self, step: int) -> float:
        remaining = (self._end - step) / (self._end - self._start) if step < self._end else 0
        return self._final + (self._initial - self._final) * remaining**3

    def _update_masks(self, step: int, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        weights = self._packed_weights()
        key_dtype = key_dtype_for(weights.values())

        def keys_of(name: str) -> torch.Tensor:
            return sort_keys(raw.kept(weights[name]), key_dtype, f"parameter {name!r}")

        # All layers are ranked before the first is pruned, so that a NaN changes nothing.
        ranking = Ranking(shapes_of(weights), keys_of, key_dtype)
        survivors = dict(keep_best(ranking, Quota(self._sparsity_at(step), self._budget)))
        for name, weight in weights.items():
            apply_pattern(name, weight, raw.pattern(weight).narrowed(survivors.pop(name)), optimizers)


def _pack_unpruned(model: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    """Pack the weights that are still plain, with masks that keep every entry.

    This cannot wait for the first update: a parameter that DDP holds can change its mask, but not its type.
    """
    plain = {name: weight for name, weight in weights.items() if not isinstance(weight, SparseTensor)}
    if plain:
        sparsify(model, {name: torch.ones((), dtype=torch.bool).expand(w.shape) for name, w in plain.items()})
