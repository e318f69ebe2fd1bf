"""`Gradual`: magnitude pruning whose sparsity rises during training."""

import warnings

import torch
from torch import nn

from ..base.arguments import check_choice, check_count, check_fraction
from ..errors import SparsityWarning
from ..model.weight import Weight, kept_values
from ..tensor import SparseTensor, raw
from ..tensor.pattern import Pattern
from .budgets import BUDGETS, Budget, Quota, kept_counts, key_dtype_of
from .model_weights import ModelWeights
from .schedule import Optimizers, Schedule, pack_unpruned
from .selection import keep_highest, sort_keys
from .weights import Selectors, weights_for_training


class Gradual(Schedule):
    """Prunes the smallest weights during training, on Zhu and Gupta's cubic schedule.

    Call `step(optimizer)` after each optimizer step. A pruned weight is never regrown. Updates rank only the
    packed values, so they need no dense copy of a weight.

    Args:
        model: the model, which may be sharded or a pipeline. It is packed immediately, so create the pruner
            before DDP or `torch.compile` wraps it.
        sparsity: the fraction that is pruned from step `end` on.
        end: the step of the last update. Steps are calls of `step`.
        start: the step of the first update.
        every: the number of steps between updates. The default is a tenth of the steps from `start` to `end`,
            but at most 100.
        initial: the sparsity at step `start`.
        budget: how layers share the kept weights, as for `magnitude`.
        include: the parameters to prune, as for `magnitude`. By default, all weight matrices except the
            embeddings and a language model's head. "*" prunes those too.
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

    _every: int

    def __init__(
        self,
        model: nn.Module,
        sparsity: float,
        *,
        end: int,
        start: int = 0,
        every: int | None = None,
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
        every = min(100, max(1, (end - start) // 10)) if every is None else every
        check_count(every, "every")
        check_choice(budget, "budget", BUDGETS)
        weights = weights_for_training(model, include, exclude)
        pack_unpruned(model, weights.own.values())
        super().__init__(model, weights.shapes)
        self._initial, self._final, self._budget = float(initial), float(sparsity), budget
        self._start, self._end, self._every = start, end, every

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {
            "sparsity": self._final,
            "start": int(self._start),
            "end": int(self._end),
            "every": int(self._every),
            "initial": self._initial,
            "budget": self._budget,
        }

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

    def _update_masks(self, weights: ModelWeights, step: int, optimizers: Optimizers) -> bool:
        key_dtype, quota = key_dtype_of(weights), Quota(self._sparsity_at(step), self._budget)
        before = weights.kept_counts()
        after = kept_counts(
            weights, lambda name: sort_keys(weights.own[name].own_values(), key_dtype, name), quota
        )
        for name, weight in weights.own.items():
            if after[name] < before[name]:
                weight.change_mask(_largest(weight, after[name], key_dtype), weight.stride, optimizers)
        dropped = sum(max(0, before[name] - after[name]) for name in before)
        self._mask_change = dropped / max(1, sum(before.values()))
        return True


def _largest(weight: Weight, count: int, key_dtype: torch.dtype) -> Pattern:
    """Return the mask of the whole weight that keeps the `count` largest of its kept entries."""
    whole = weight.gathered()
    old = (
        raw.pattern(whole)
        if isinstance(whole, SparseTensor)
        else Pattern.all_kept(whole.numel(), whole.device)
    )
    keys = sort_keys(kept_values(whole), key_dtype, weight.name)
    del whole  # A gathered weight is freed before the selection allocates its mask.
    return old.narrowed(keep_highest(keys, count))
