"""`Gradual`: magnitude pruning, a little at a time."""

import warnings
from collections.abc import Sequence

import torch
from torch import nn

from ..base.arguments import check_count, check_fraction
from ..errors import SparsityWarning
from . import budgets
from .budgets import Budget
from .schedule import Schedule, change, pack_whole
from .selection import checked_ranks, is_wide
from .weights import Selectors, prunable


class Gradual(Schedule):
    """Prunes the smallest weights on Zhu and Gupta's cubic schedule. Call `step(optimizer)` after each step.

    It packs the model at once, so make it before DDP or `torch.compile` wraps that. A pruned weight
    never returns.

    Args:
        sparsity: the fraction that is pruned from step `end` on.
        end, start, every: the masks change at step `start`, every so many steps after it, and at step `end`.
        initial: the sparsity at step `start`.
        budget, include, exclude: as for `magnitude`.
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
        check_count(start, "start", 0)
        check_count(end, "end", max(1, start))
        check_count(every, "every")
        budgets.check_budget(budget, model)
        weights = prunable(model, include, exclude)
        pack_whole(model, weights)
        super().__init__(model, weights)
        self._initial, self._final, self._budget = float(initial), float(sparsity), budget
        self._start, self._end, self._every = start, end, every

    def _is_due(self, step: int) -> bool:
        regular = self._start <= step < self._end and (step - self._start) % self._every == 0
        return regular or step == self._end or (step == 1 and self._start == 0 and self._initial > 0)

    def _note_length(self, steps: float, what: str = "training ends") -> None:
        if 0 < steps < self._end:
            warnings.warn(
                f"{what} at step {steps}, but Gradual reaches its sparsity of {self._final:g} only at step "
                f"{self._end}. Its `end` counts optimizer steps",
                SparsityWarning,
                stacklevel=2,
            )

    def _has_pruned(self) -> bool:
        return any(self._is_due(step) and self._sparsity(step) > 0 for step in range(1, self._steps + 1))

    def _sparsity(self, step: int) -> float:
        left = (self._end - step) / (self._end - self._start) if step < self._end else 0
        return self._final + (self._initial - self._final) * left**3

    def _update(self, step: int, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        weights = self._weights()
        shapes, wide = {name: weight.shape for name, weight in weights.items()}, is_wide(weights.values())

        def ranks(name: str) -> torch.Tensor:
            return checked_ranks(weights[name]._packed.kept, wide, f"parameter {name!r}")

        # All are ranked first, so that a NaN changes nothing.
        keeps = dict(budgets.best(shapes, ranks, self._sparsity(step), self._budget, wide))
        for name, weight in weights.items():
            change(name, weight, weight._packed.pattern.narrowed(keeps.pop(name)), optimizers)
