"""Raising the student's sparsity during a distillation, by calling `prune` up to three times.

`prune` refits the kept weights after choosing each mask. In runs of a few hundred steps, that ended far
better than `Gradual`'s magnitude pruning or ELSA. Letting RigL move the final mask did not help.
"""

import math
from collections.abc import Sequence

import torch
from torch import nn

from ..model.weight import Weight, kept_values
from ..pruning.blockwise.entry import PruneOptions
from ..pruning.blockwise.regrouping import regrouped, unpadded_batches
from ..pruning.schedule import pack_unpruned
from ..pruning.sparsities import NOfM
from ..pruning.weights import Selectors
from .data import inputs_for

# The fraction of the run that lies between two stages.
INTERVAL = 0.15
# `prune` gets this many of its regrouped batches, which have about 512 tokens each.
CALIBRATION_BATCHES = 32
_MOST_STAGES = 3
# A stage keeps at least this share of the weights that are left, unless that takes too many stages.
_KEPT_SHARE = 0.7


class Stages:
    """Prunes the student toward a final sparsity. The constructor raises whatever `prune` would refuse."""

    def __init__(
        self,
        student: nn.Module,
        final: float | NOfM,
        batches: Sequence[object],
        include: Selectors,
        exclude: Selectors,
    ) -> None:
        self._student, self._final, self._selectors = student, final, (include, exclude)
        self._batches = regrouped(
            unpadded_batches(student, [inputs_for(student, batch) for batch in batches])
        )[:CALIBRATION_BATCHES]
        self._weights = self._job(str(final) if isinstance(final, NOfM) else final).weights_to_prune(
            student, self._batches
        )

    def sparsities(self) -> list[float | str]:
        """Return the sparsity of each stage, starting from the student's present sparsity."""
        weights, final = self._weights.values(), self._final
        density = sum(len(kept_values(w)) for w in weights) / max(1, sum(map(torch.numel, weights)))
        if isinstance(final, NOfM):
            # Each pattern is a subset of the one before it, but not of a mask that the student has already.
            counts = range(final.n, final.m if density == 1 else final.n + 1)[:_MOST_STAGES]
            return [f"{n}:{final.m}" for n in reversed(counts)]
        if 1 - final > density + 0.001:
            raise ValueError(
                f"the student has a sparsity of {1 - density:.1%} already, and distill cannot lower it to "
                f"{final:.1%}"
            )
        if 1 - final > density - 0.001:
            return []
        share = (1 - final) / density
        count = min(_MOST_STAGES, math.ceil(math.log(max(share, 1e-9), _KEPT_SHARE)))
        return [*(1 - density * share ** (stage / count) for stage in range(1, count)), final]

    def pack(self) -> None:
        """Pack the weights to prune without pruning them, so that a state dict can give them any mask."""
        pack_unpruned(self._student, [Weight(*named) for named in self._weights.items()])

    def prune(self, sparsity: float | str, *, is_last: bool, progress: bool) -> None:
        # Tuning each block doubles the time, so it is spent on the last stage only.
        self._job(sparsity, tune=2 if is_last else 0, progress=progress).run(self._student, self._batches)

    def _job(self, sparsity: float | str, *, tune: int = 0, progress: bool = False) -> PruneOptions:
        return PruneOptions(sparsity, "admm", tune, "uniform", *self._selectors, None, progress)
