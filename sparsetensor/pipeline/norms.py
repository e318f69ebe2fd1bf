"""The norm and the overflow of the whole model's gradient, of which each rank holds a part."""

from collections.abc import Sequence

import torch
from torch import nn

from ..tensor import SparseTensor
from .gradients import ParameterCopies
from .grid import Grid


@torch.no_grad()
def agree_on_overflow(grid: Grid, parameters: Sequence[nn.Parameter]) -> None:
    """Put NaN into all gradients if any rank has an inf or NaN, so that every GradScaler skips its step.

    This is a collective.
    """
    grads = [p.grad for p in parameters if p.grad is not None and p.numel()]
    finite = bool(
        nn.utils.get_total_norm([g.to_dense() if g.is_sparse else g for g in grads], torch.inf).isfinite()
    )
    if not grid.reduce(finite, min):
        for grad in grads:
            (grad._packed.kept if isinstance(grad, SparseTensor) else grad).mul_(torch.nan)


def total_norm(copies: ParameterCopies, stage: nn.Module, norm_type: float) -> torch.Tensor:
    """Return the whole gradient's norm, in which each parameter counts once. This is a collective."""
    grid = copies.grid
    grads = [
        parameter.grad
        for name, parameter in stage.named_parameters()
        if parameter.grad is not None and grid.replica == 0 and copies.holders(name)[0] == grid.stage
    ]
    norms = grid.reduce([nn.utils.get_total_norm(grads, norm_type).cpu()] if grads else [], list.__add__)
    return torch.linalg.vector_norm(torch.stack(norms), norm_type) if norms else torch.zeros((), device="cpu")
