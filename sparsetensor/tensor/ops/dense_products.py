"""Matrix products of dense tensors with PyTorch's own ops, for the dense route and for double backward."""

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
    if features_last:  # PyTorch would multiply a non-contiguous batch one item at a time.
        return linear(x.contiguous() if x.dim() > 2 else x, matrix, bias)
    if bias is None:
        return (matrix @ x).contiguous()
    # Only convolutions reach this case. PyTorch's convolution adds the bias before it rounds the result, so
    # a convolution with a kernel size of 1 is used here to round in the same way.
    out = F.conv1d(x.reshape(-1, *x.shape[-2:]), matrix.contiguous().unsqueeze(-1), bias)
    return out.reshape(*x.shape[:-2], *out.shape[-2:]).contiguous()


def outer_sum(
    left: torch.Tensor, right: torch.Tensor, *, features_last: bool, linear: Linear = F.linear
) -> torch.Tensor:
    """Return a matrix's gradient: the outer product of two tensors' features, summed over all tokens."""
    if not features_last:
        left, right = left.mT, right.mT
    if left.dim() != 2:
        left, right = left.reshape(-1, left.shape[-1]), right.reshape(-1, right.shape[-1])
    return linear(left.t(), right.t(), None)


def gather_part(
    pattern: Pattern, dense: torch.Tensor, start: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Return packed values for the whole pattern, where `dense` supplies the positions from `start` on.

    `dense` may cover only part of the pattern's flat buffer. The kept entries outside that part are zero.
    """
    dense = dense.view(-1)
    if dense.numel() != pattern.numel:
        dense = F.pad(dense, (start, pattern.numel - start - dense.numel()))
    return pattern.gather(dense, dtype)
