"""Gradient clipping and overflow detection for a model of which each rank holds only a part."""

from collections.abc import Sequence

import torch
from torch import nn

from ..model.sharded import cut_dim, is_shard, local_part
from ..tensor import SparseTensor, raw
from .gradients import ParameterCopies
from .grid import Grid


@torch.no_grad()
def agree_on_overflow(grid: Grid, parameters: Sequence[nn.Parameter]) -> None:
    """Put NaN into all gradients if any rank has an inf or NaN, so that every GradScaler skips its step.

    This is a collective.
    """
    parts = (local_part(p.grad) for p in parameters if p.grad is not None)
    grads = [grad for grad in parts if grad.numel()]
    finite = bool(
        nn.utils.get_total_norm([g.to_dense() if g.is_sparse else g for g in grads], torch.inf).isfinite()
    )
    if not grid.reduce(finite, min):
        for grad in grads:
            (raw.kept(grad) if isinstance(grad, SparseTensor) else grad).mul_(torch.nan)


@torch.no_grad()
def total_norm(copies: ParameterCopies, stage: nn.Module, norm_type: float) -> torch.Tensor:
    """Return the whole gradient's norm, in which each parameter counts once. This is a collective."""
    grid = copies.grid
    counted = (
        local_part(parameter.grad)
        for name, parameter in stage.named_parameters()
        if parameter.grad is not None
        and (grid.replica, grid.stage) == (0, copies.holders(name)[0])
        and (grid.shard == 0 or cut_dim(parameter) is not None)
    )
    grads = [grad for grad in counted if grad.numel()]
    norms = grid.reduce([nn.utils.get_total_norm(grads, norm_type).cpu()] if grads else [], list.__add__)
    return torch.linalg.vector_norm(torch.stack(norms), norm_type) if norms else torch.zeros((), device="cpu")


def clip(parameters: Sequence[nn.Parameter], max_norm: float, norm: torch.Tensor) -> None:
    """Scale this rank's gradients, given that the whole model's gradient has the norm `norm`."""
    for sharded in (False, True):  # PyTorch refuses a list that mixes DTensors and plain tensors.
        nn.utils.clip_grads_with_norm_([p for p in parameters if is_shard(p) == sharded], max_norm, norm)
