"""`RigL`: training at a fixed sparsity, while the smallest weights are dropped and others are regrown.

Growing by gradient needs the dense gradient, which a packed weight does not normally compute. So before an
update step, each weight gets a gradient observer. The backward pass then computes that weight's gradient
dense, and the gradient hook passes it to the observer before masking it. The observer keeps only a
`TruncatedGradient`.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal

import torch
import torch.distributed as dist
from torch import nn

from ..base import migrations
from ..base.arguments import check_choice, check_count, check_fraction
from ..model.convert import sparsify
from ..model.distributed_module import DistributedModule
from ..tensor import SparseTensor, raw
from ..tensor.parameter import observe_gradient
from ..tensor.pattern import Pattern
from . import one_shot
from .budgets import Budget
from .eager import uncompiled_code
from .regrowth import TruncatedGradient, initialize_grown_state
from .schedule import Schedule, apply_pattern
from .selection import check_no_nan, keep_highest, key_dtype_for, sort_keys, top_positions
from .weights import Selectors, prunable_weights, reusable


class RigL(Schedule):
    """Keeps the sparsity fixed during training, dropping each layer's smallest weights and growing as many.

    The method is Evci et al.'s. Call `step(optimizer)` after each optimizer step.

    Args:
        model: the model. With a `sparsity` it is packed immediately, so create the pruner before DDP or
            `torch.compile` wraps it.
        sparsity: the sparsity of the random initial mask. Without it, the parameters that are packed
            already start from their own masks.
        end: the step at which mask updates stop, counted in calls of `step`. It is usually 75% of the run.
        every: the number of steps between updates.
        fraction: the fraction of a layer's kept weights that an update replaces. It decays along a cosine to
            zero at `end`.
        regrow: "gradient" grows where the step's dense gradient is largest. "random" is SET (Mocanu et al.).
        budget: how layers share the kept weights of the first mask, as for `magnitude`.
        seed: decides the first mask, and random growth.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.
        process_group: the data-parallel ranks, by default all ranks. They sum their gradients, so that all
            choose the same mask.

    Raises:
        ValueError: there is neither a sparsity nor a packed weight that trains.
        TypeError: the model is a Pipeline.

    Example:
        >>> model = nn.Linear(10, 10)
        >>> pruner = st.pruning.RigL(model, 0.8, end=6, every=2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> for _ in range(8):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(4, 10)).square().mean().backward()
        ...     optimizer.step()
        ...     if pruner.step(optimizer):
        ...         print(pruner.steps, model.weight.nnz)
        2 20
        4 20
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: float | None = None,
        *,
        end: int,
        every: int = 100,
        fraction: float = 0.3,
        regrow: Literal["gradient", "random"] = "gradient",
        budget: Budget = "erk",
        seed: int = 0,
        include: Selectors = None,
        exclude: Selectors = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        check_count(every, "every")
        check_count(end, f"end, with an update every {every} steps,", least=every + 1)
        check_count(seed, "seed", least=0)
        check_fraction(fraction, "fraction")
        check_choice(regrow, "regrow", ("gradient", "random"))
        if isinstance(model, DistributedModule):
            raise TypeError("RigL does not work on a Pipeline: use Gradual, or find the mask first")
        include, exclude = reusable(include), reusable(exclude)
        weights = prunable_weights(model, include, exclude)
        chosen = [name for name, w in weights.items() if sparsity is not None or isinstance(w, SparseTensor)]
        if not any(weights[name].requires_grad for name in chosen):
            raise ValueError("RigL has no packed weight that trains: pass a sparsity, or call sparsify first")
        if sparsity is not None:
            mask = one_shot.random(
                model, sparsity, budget=budget, seed=seed, include=include, exclude=exclude
            )
            sparsify(model, mask)
        super().__init__(model, chosen)
        self._end, self._every, self._fraction, self._seed = end, every, fraction, seed
        self._by_gradient, self._group = regrow == "gradient", process_group
        self._gradients: dict[str, TruncatedGradient] = {}
        # Undoes what `_continue_from` has set up to see the next step's dense gradients.
        self._watching = ExitStack()
        self._continue_from(0)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_gradients": {}, "_watching": ExitStack(), "_group": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(migrations.rigl_attributes(state))

    def __del__(self) -> None:
        if hasattr(self, "_watching"):  # The constructor may have raised.
            self._pause()

    def _pause(self) -> None:
        self._watching.close()

    def _is_due(self, step: int) -> bool:
        return step % self._every == 0 and step < self._end

    def _replacement_count(self, step: int, weight: SparseTensor) -> int:
        """Return how many of the weight's entries this step's update drops, and so how many it grows."""
        if not weight.requires_grad or raw.pattern(weight).full:
            return 0
        return round(weight.nnz * self._fraction * (1 + math.cos(math.pi * step / self._end)) / 2)

    def _continue_from(self, steps: int) -> None:
        """If the next step is an update, observe each dense gradient and truncate it as it arrives."""
        super()._continue_from(steps)
        self._pause()
        self._gradients = {}
        if not (self._by_gradient and self._is_due(steps + 1)):
            return
        for name, weight in self._packed_weights().items():
            if count := self._replacement_count(steps + 1, weight):
                gradient = TruncatedGradient(raw.pattern(weight), weight.stride(), candidates=2 * count)
                self._gradients[name] = gradient
                observe_gradient(weight, gradient.add)
                self._watching.callback(_stop_observing, weight)
        # Compiled code computes only the kept entries of a gradient.
        self._watching.enter_context(uncompiled_code())

    def _update_masks(self, step: int, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        weights = {name: w for name, w in self._packed_weights().items() if self._replacement_count(step, w)}
        for name, weight in weights.items():  # All are checked first, so that a NaN changes nothing.
            check_no_nan(raw.kept(weight), f"parameter {name!r}")
        for name, weight in weights.items():
            self._drop_and_grow(step, name, weight, optimizers)

    def _growth_scores(self, step: int, name: str, weight: SparseTensor) -> torch.Tensor:
        """Return a score for each of the weight's entries, flat and in memory order. The highest grow."""
        if not self._by_gradient:
            return one_shot.random_scores(weight, self._seed, step, self._names.index(name)).view(-1)
        truncated = self._gradients.pop(name, None)
        if truncated is None:  # No gradient arrived. This rank still joins the all-reduce, with zeros.
            truncated = TruncatedGradient(raw.pattern(weight), weight.stride(), candidates=0)
        gradient = truncated.to_dense(like=raw.values(weight))
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(gradient, group=self._group)
        return gradient.abs_()

    def _drop_and_grow(
        self, step: int, name: str, weight: SparseTensor, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        """Update one weight's mask. An entry that is dropped and at once grown again stays as it is."""
        count, scores = self._replacement_count(step, weight), self._growth_scores(step, name, weight)
        old = raw.pattern(weight).kept_indices().long()
        survives = keep_highest(sort_keys(raw.kept(weight), key_dtype_for([weight]), name), len(old) - count)
        old_scores = scores[old]
        # If too few gradients are nonzero, as after an overflow, the dropped entries are regrown first.
        scores[old] = torch.where(survives, 0, old_scores.clamp(min=torch.finfo(scores.dtype).tiny))
        positions, is_grown = _merge_positions(old, survives, top_positions(scores, count))
        apply_pattern(name, weight, Pattern.from_indices(positions, len(scores)), optimizers)
        if self._by_gradient:
            relative_gradient = scores[positions[is_grown]] / old_scores.square().mean().sqrt()
        else:
            relative_gradient = torch.ones_like(positions[is_grown], dtype=torch.float32)
        relative_gradient = relative_gradient.nan_to_num(nan=1, posinf=1).clamp(min=1, max=1000)
        for optimizer in optimizers:
            initialize_grown_state(optimizer, weight, is_grown, relative_gradient)


def _merge_positions(
    old: torch.Tensor, survives: torch.Tensor, chosen: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the surviving and the chosen positions in order, and a mask of those that are not in `old`.

    Both sets of positions are sorted and disjoint, so merging them needs no pass over the whole layer.
    """
    survivors = old[survives]
    slots = torch.searchsorted(survivors, chosen) + torch.arange(len(chosen), device=old.device)
    is_new = survives.new_zeros(len(survivors) + len(chosen)).index_fill_(0, slots, value=True)
    positions = old.new_empty(len(is_new)).masked_scatter_(~is_new, survivors).index_copy_(0, slots, chosen)
    is_new[slots] = old[torch.searchsorted(old, chosen).clamp_(max=len(old) - 1)] != chosen
    return positions, is_new


def _stop_observing(weight: SparseTensor) -> None:
    if isinstance(weight, SparseTensor):  # `densify` may have made it plain meanwhile.
        observe_gradient(weight, None)
