"""`RigL`: training at a fixed sparsity, while the smallest weights are dropped and others are regrown.

Growing by gradient needs the dense gradient, which a packed weight does not normally compute. So before an
update step, each weight gets a gradient observer. The backward pass then computes that weight's gradient
dense, and the gradient hook passes it to the observer before masking it. The observer keeps only a
`TruncatedGradient`.
"""

import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch import nn

from ..base import migrations
from ..base.arguments import check_choice, check_count, check_fraction
from ..model.convert import sparsify
from ..tensor import SparseTensor, raw
from ..tensor.pattern import Pattern
from . import one_shot
from .budgets import BUDGETS, Budget, Quota
from .eager import uncompiled_code
from .model_weights import ModelWeights
from .regrowth import TruncatedGradient, initialize_grown_state
from .schedule import Optimizers, Schedule
from .selection import keep_highest, key_dtype_for, sort_keys, top_positions
from .weights import Selectors, chosen_weights, weights_for_training


class RigL(Schedule):
    """Keeps the sparsity fixed during training, dropping each layer's smallest weights and growing as many.

    The method is Evci et al.'s. Call `step(optimizer)` after each optimizer step.

    Args:
        model: the model, which may be sharded or a pipeline. With a `sparsity` it is packed immediately, so
            create the pruner before DDP or `torch.compile` wraps it.
        sparsity: the sparsity of the random initial mask. Without it, the parameters that are packed
            already start from their own masks.
        end: the step at which mask updates stop, counted in calls of `step`. It is usually 75% of the run.
        every: the number of steps between updates.
        fraction: the fraction of a layer's kept weights that an update replaces. It decays along a cosine to
            zero at `end`.
        regrow: "gradient" grows where the step's dense gradient is largest. "random" is SET (Mocanu et al.).
        budget: how layers share the kept weights of the first mask, as for `magnitude`.
        seed: decides the first mask, and random growth.
        include: the parameters to prune, as for `magnitude`. By default, all weight matrices except the
            embeddings and a language model's head. "*" prunes those too.
        exclude: the parameters to leave alone, as for `magnitude`.
        process_group: the ranks that train the model, by default all ranks. They sum their gradients, so
            that all choose the same mask. A pipeline knows its own ranks.

    Raises:
        ValueError: there is neither a sparsity nor a packed weight that trains.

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

    _every: int
    _sparsity: float | None = None  # An earlier release's pickle lacks it.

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
        check_choice(budget, "budget", BUDGETS)
        if sparsity is not None:
            check_fraction(sparsity)
        weights = (chosen_weights if sparsity is None else weights_for_training)(model, include, exclude)
        flags = weights.totals_by_name(
            lambda name: [weights.own[name].is_packed, weights.own[name].parameter.requires_grad], length=2
        )
        chosen = {name: trains for name, (packed, trains) in flags.items() if packed or sparsity is not None}
        if not any(chosen.values()):
            raise ValueError("RigL has no packed weight that trains: pass a sparsity, or call sparsify first")
        if sparsity is not None:
            sparsify(model, one_shot.random_mask(model, weights, Quota(float(sparsity), budget), seed))
        super().__init__(model, chosen)
        self._end, self._every, self._fraction, self._seed = end, every, fraction, seed
        self._sparsity = None if sparsity is None else float(sparsity)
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

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {
            "end": int(self._end),
            "every": int(self._every),
            "fraction": float(self._fraction),
            "regrow": "gradient" if self._by_gradient else "random",
            "seed": int(self._seed),
            "sparsity": self._sparsity,
        }

    def _is_due(self, step: int) -> bool:
        return step % self._every == 0 and step < self._end

    def _replacement_counts(self, weights: ModelWeights, step: int) -> dict[str, int]:
        """Return how many entries this step's update drops, and so grows, in each weight that it changes."""
        fraction = self._fraction * (1 + math.cos(math.pi * step / self._end)) / 2
        kept = weights.kept_counts()
        counts = {
            name: round(kept[name] * fraction)
            for name, weight in weights.own.items()
            if weight.parameter.requires_grad and kept[name] < weight.shape.numel()
        }
        return {name: count for name, count in counts.items() if count}

    def _continue_from(self, steps: int) -> None:
        """If the next step is an update, observe each dense gradient and truncate it as it arrives."""
        super()._continue_from(steps)
        self._pause()
        self._gradients = {}
        if not (self._by_gradient and self._is_due(steps + 1)):
            return
        weights, folder = self._weights(), self._watching.enter_context(tempfile.TemporaryDirectory())
        for number, (name, count) in enumerate(self._replacement_counts(weights, steps + 1).items()):
            weight = weights.own[name]
            self._gradients[name] = TruncatedGradient(weight, 2 * count, Path(folder, str(number)))
            weight.observe_gradient(self._gradients[name].add)
            self._watching.callback(weight.observe_gradient, None)
        # Compiled code computes only the kept entries of a gradient.
        self._watching.enter_context(uncompiled_code())

    def _update_masks(self, weights: ModelWeights, step: int, optimizers: Optimizers) -> bool:
        kept, counts = sum(weights.kept_counts().values()), self._replacement_counts(weights, step)
        grown = {name: self._drop_and_grow(weights, step, name, counts[name], optimizers) for name in counts}

        def count_once(name: str, total: torch.Tensor) -> None:
            if not any(group.rank() for group in weights.own[name].groups):
                total += grown.get(name, 0)

        self._mask_change = int(weights.total((), count_once)) / max(1, kept)
        return True

    def _growth_scores(self, weights: ModelWeights, step: int, name: str) -> torch.Tensor:
        """Return a flat score for each entry of the whole weight, in memory order. The highest grow."""
        weight = weights.own[name]
        if not self._by_gradient:
            return one_shot.random_scores(weight, self._seed, step, self._names.index(name)).view(-1)
        if name in self._gradients:
            if self._gradients[name].weight.parameter is not weight.parameter:
                raise RuntimeError(
                    "the model was sharded after RigL began to wait for this step's gradients: make the "
                    "pruner, and load its state, after sharding"
                )
            weight.observe_gradient(None)  # The observer would keep the record, and so the old mask, alive.
            gradient = weight.pad_to_whole(self._gradients.pop(name).to_dense())
        else:  # This rank still takes part in the sum.
            dtype = torch.promote_types(weight.parameter.dtype, torch.float32)
            gradient = torch.zeros(weight.shape.numel(), dtype=dtype, device=weight.device)
        return weights.sum_over_copies(name, gradient, self._group).abs_()

    def _drop_and_grow(
        self, weights: ModelWeights, step: int, name: str, count: int, optimizers: Optimizers
    ) -> int:
        """Update one weight's mask, and return how many of its entries are new.

        An entry that is dropped and at once grown again stays as it is.
        """
        weight = weights.own[name]
        whole = weight.gathered()
        assert isinstance(whole, SparseTensor)
        old = raw.pattern(whole).kept_indices().long()
        survives = keep_highest(sort_keys(raw.kept(whole), key_dtype_for([whole]), name), len(old) - count)
        del whole
        scores = self._growth_scores(weights, step, name)
        old_scores = scores[old]
        # If too few gradients are nonzero, as after an overflow, the dropped entries are regrown first.
        scores[old] = torch.where(survives, 0, old_scores.clamp(min=torch.finfo(scores.dtype).tiny))
        positions, is_grown = _merge_positions(old, survives, top_positions(scores, count))
        if self._by_gradient:
            relative_gradient = scores[positions[is_grown]] / old_scores.square().mean().sqrt()
        else:
            relative_gradient = torch.ones_like(positions[is_grown], dtype=torch.float32)
        relative_gradient = relative_gradient.nan_to_num(nan=1, posinf=1).clamp(min=1, max=1000)
        del scores
        pattern = Pattern.from_indices(positions, weight.shape.numel())
        with weight.state_as_floats(optimizers):
            weight.change_mask(pattern, weight.stride, optimizers)
            for optimizer in optimizers:
                initialize_grown_state(optimizer, weight, is_grown, relative_gradient)
        return len(relative_gradient)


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
