"""`RigL`: training at one sparsity, while the weakest weights give way to more promising ones."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from ..base.arguments import check_choice, check_count, check_fraction
from ..model.convert import sparsify
from ..model.distributed_module import DistributedModule
from ..tensor import SparseTensor
from ..tensor.pattern import Pattern
from . import budgets, one_shot
from .budgets import Budget
from .eager import uncompiled_code
from .regrowth import Digest, soften_first_steps
from .schedule import Schedule, change
from .selection import checked_ranks, is_wide, top_positions
from .weights import Selectors, prunable


class RigL(Schedule):
    """Drops each layer's smallest weights and grows as many (Evci et al.).

    Call `step(optimizer)` after each step. With a sparsity it packs the model at once, so make it before DDP
    or `torch.compile` wraps that.

    Args:
        sparsity: that of a random first mask. Without it, packed parameters start from their masks.
        end, every: the masks change every so many steps before step `end`, usually 3/4 of the run.
        fraction: the part of a layer's weights that is replaced. It falls along a cosine to zero at `end`.
        regrow: "gradient" grows where the step's dense gradient is largest. "random" is SET (Mocanu et al.).
        budget, seed, include, exclude: as for `random`.
        process_group: the data-parallel ranks, if not all. They add up their gradients, and so agree.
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
        check_count(end, f"end, with an update every {every} steps,", every + 1)
        check_count(seed, "seed", 0)
        check_fraction(fraction, "fraction")
        check_choice(regrow, "regrow", ("gradient", "random"))
        if isinstance(model, DistributedModule):
            raise TypeError("RigL does not work on a Pipeline: use Gradual, or find the mask first")
        weights = prunable(model, include, exclude)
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
        self._digests: dict[str, Digest] = {}
        self._watching = ExitStack()
        self._go_to(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_digests": {}, "_watching": ExitStack(), "_group": None}

    def __del__(self) -> None:
        if hasattr(self, "_watching"):
            self._pause()

    def _pause(self) -> None:
        self._watching.close()

    def _is_due(self, step: int) -> bool:
        return step % self._every == 0 and step < self._end

    def _swaps(self, step: int, weight: SparseTensor) -> int:
        if not weight.requires_grad or weight._packed.pattern.full:
            return 0
        return round(weight.nnz * self._fraction * (1 + math.cos(math.pi * step / self._end)) / 2)

    def _go_to(self, steps: int) -> None:
        """Before an update step, each dense gradient is asked for, and cut down as soon as it arrives."""
        super()._go_to(steps)
        self._pause()
        self._digests = {}
        if not (self._by_gradient and self._is_due(steps + 1)):
            return
        for name, weight in self._weights().items():
            if swaps := self._swaps(steps + 1, weight):
                self._digests[name] = digest = Digest(weight._packed.pattern, weight.stride(), 2 * swaps)
                weight._packed.observer = digest.add
                self._watching.callback(_stop_observing, weight)
        # Compiled code computes only the kept entries of a gradient.
        self._watching.enter_context(uncompiled_code())

    def _update(self, step: int, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        weights = {name: weight for name, weight in self._weights().items() if self._swaps(step, weight)}
        for name, weight in weights.items():  # All are checked first, so that a NaN changes nothing.
            checked_ranks(weight._packed.kept, False, f"parameter {name!r}")
        for name, weight in weights.items():
            self._swap(name, weight, self._swaps(step, weight), self._scores(step, name, weight), optimizers)

    def _scores(self, step: int, name: str, weight: SparseTensor) -> torch.Tensor:
        """Flat, in memory order."""
        if not self._by_gradient:
            return one_shot.noise(weight, self._seed, step, self._names.index(name)).view(-1)
        digest = self._digests.pop(name, None) or Digest(weight._packed.pattern, weight.stride(), 0)
        gradient = digest.dense(weight._packed.values)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(gradient, group=self._group)
        return gradient.abs_()

    def _swap(
        self, name: str, weight: SparseTensor, swaps: int, scores: torch.Tensor, optimizers: Sequence[Any]
    ) -> None:
        """A dropped weight may be grown again at once, and then stays as it is."""
        old, wide = weight._packed.pattern.kept_indices().long(), is_wide([weight])
        survives = budgets.highest(checked_ranks(weight._packed.kept, wide, name), len(old) - swaps, wide)
        old_scores = scores[old]
        # Where there are too few gradients, as after an overflow, the dropped come back before any other.
        scores[old] = torch.where(survives, 0, old_scores.clamp(min=torch.finfo(scores.dtype).tiny))
        positions, new = _merged(old, survives, top_positions(scores, swaps))
        change(name, weight, Pattern.from_indices(positions, len(scores)), optimizers)
        strength = (
            scores[positions[new]] / old_scores.square().mean().sqrt()
            if self._by_gradient
            else new[new].float()
        )
        for optimizer in optimizers:
            soften_first_steps(optimizer, weight, new, strength.nan_to_num(1, 1).clamp(1, 1000))


def _merged(
    old: torch.Tensor, survives: torch.Tensor, chosen: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The survivors' and the chosen positions in order, and which of them are not among the old.

    Both ascend and share none, so merging them needs no pass over the whole layer.
    """
    stays = old[survives]
    slots = torch.searchsorted(stays, chosen) + torch.arange(len(chosen), device=old.device)
    new = survives.new_zeros(len(stays) + len(chosen)).index_fill_(0, slots, True)
    positions = old.new_empty(len(new)).masked_scatter_(~new, stays).index_copy_(0, slots, chosen)
    new[slots] = old[torch.searchsorted(old, chosen).clamp_(max=len(old) - 1)] != chosen
    return positions, new


def _stop_observing(weight: SparseTensor) -> None:
    if isinstance(weight, SparseTensor):  # Not after `densify`.
        weight._packed.observer = None
