"""Products of dense tensors by torch's own ops, which the dense route and double backward use."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..pattern import Pattern

# `F.linear`, or a backend's faster form of it.
Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def dense_product(
    matrix: torch.Tensor,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    features_last: bool,
    linear: Linear = F.linear,
) -> torch.Tensor:
    """Compute `x @ matrix.T + bias` if `features_last`, and otherwise `matrix @ x + bias`, by torch's ops."""
    if features_last:  # Unless it is contiguous, a batch would be multiplied an item at a time.
        return linear(x.contiguous() if x.dim() > 2 else x, matrix, bias)
    if bias is None:
        return (matrix @ x).contiguous()
    # A convolution, which adds its bias before it rounds.
    out = F.conv1d(x.reshape(-1, *x.shape[-2:]), matrix.contiguous().unsqueeze(-1), bias)
    return out.reshape(*x.shape[:-2], *out.shape[-2:]).contiguous()


def outer_sum(
    left: torch.Tensor, right: torch.Tensor, *, features_last: bool, linear: Linear = F.linear
) -> torch.Tensor:
    """Sum the outer product of two tensors' features over all tokens, which gives a matrix's gradient."""
    if not features_last:
        left, right = left.mT, right.mT
    if left.dim() != 2:
        left, right = left.reshape(-1, left.shape[-1]), right.reshape(-1, right.shape[-1])
    return linear(left.t(), right.t(), None)


def gather_part(
    pattern: Pattern, dense: torch.Tensor, start: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Pack `dense`, which is the buffer's part from entry `start` on. The other slots hold zeros."""
    dense = dense.view(-1)
    if dense.numel() != pattern.numel:
        dense = F.pad(dense, (start, pattern.numel - start - dense.numel()))
    return pattern.gather(dense, dtype)
