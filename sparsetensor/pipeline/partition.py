"""Cutting a sequence of layers into stages of equal cost."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from ..model.sharded import local_part
from ..tensor import SparseTensor


def cost_of(layer: nn.Module, *, on_cpu: bool) -> int:
    """Count the weights that an input is multiplied by. Pruned weights are left out only on the CPU."""
    total = 0
    for module in layer.modules():
        for weight in map(local_part, module.parameters(recurse=False)):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                total += module.embedding_dim
            elif not nn.parameter.is_lazy(weight):
                total += weight.nnz if on_cpu and isinstance(weight, SparseTensor) else weight.numel()
    return total


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Return the index of the first layer of each stage after the first.

    The split minimises the cost of the most expensive stage, and then makes the other stages as even as
    possible. A layer of zero cost stays with the layer before it. A stage thus ends after a ReLU rather than
    before it, and sends activations whose zeros can be left out.
    """
    ends = np.concatenate([[0.0], np.cumsum(np.asarray(costs, float))])
    # spans[i, j] is the cost of a stage that holds layers[i:j].
    spans = np.where(np.tri(len(ends), dtype=bool), np.inf, ends[None, :] - ends[:, None])
    worst = spans[0]
    for _ in range(stages - 1):
        worst = np.maximum(worst[:, None], spans).min(0)
    squares = np.where(spans <= worst[-1], spans**2, np.inf)
    best, choices = squares[0], []
    for _ in range(stages - 1):
        totals = best[:, None] + squares
        choices.append(len(ends) - 1 - totals[::-1].argmin(0))
        best = totals.min(0)
    starts = [len(costs)]
    for choice in reversed(choices):
        starts.insert(0, int(choice[starts[0]]))
    return starts[:-1]
