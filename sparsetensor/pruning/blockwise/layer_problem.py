"""The least-squares problem of pruning one matrix, its two simplest solvers, and helpers for all solvers."""

from typing import NamedTuple

import torch

from ..selection import even_shares, keep_highest, keep_highest_in_rows, key_dtype_for, sort_keys
from ..sparsities import NOfM

# How many entries of a matrix to keep, or the pattern that they must follow.
Kept = int | NOfM


class LayerProblem(NamedTuple):
    """Find a sparse V for which `X @ V.T` is closest to `Z @ weight.T`.

    The rows of X are the layer's inputs in the pruned model, and those of Z its inputs in the dense model.

    Attributes:
        weight: the dense matrix, (outputs, inputs).
        gram: `X.T @ X`, which is half the Hessian. Wanda gets only its diagonal, and magnitude gets ones.
        drift: `(Z - X).T @ X`, or None to assume that Z equals X.
        allowed: where V may be nonzero, or None for anywhere.
    """

    weight: torch.Tensor
    gram: torch.Tensor
    drift: torch.Tensor | None = None
    allowed: torch.Tensor | None = None


class Solution(NamedTuple):
    """A pruned matrix and its mask. The matrix is zero where the mask is false."""

    weight: torch.Tensor
    mask: torch.Tensor


def keep_best_scores(scores: torch.Tensor, kept: Kept, allowed: torch.Tensor | None) -> torch.Tensor:
    """Return a mask of the scores of largest magnitude, among the allowed ones."""
    keys = _keys(scores, allowed)
    mask = (
        keep_highest_in_rows(keys.view(-1, kept.m), kept.n)
        if isinstance(kept, NOfM)
        else keep_highest(keys, kept)
    )
    return _within(mask.view(scores.shape), allowed)


def by_magnitude(problem: LayerProblem, kept: Kept) -> Solution:
    """Keep the largest weights, unchanged."""
    mask = keep_best_scores(problem.weight, kept, problem.allowed)
    return Solution(problem.weight * mask, mask)


def by_wanda(problem: LayerProblem, kept: Kept) -> Solution:
    """Keep each output's weights with the largest `|weight| * input norm`, unchanged (Sun et al.)."""
    scores = problem.weight * problem.gram.sqrt()
    if isinstance(kept, NOfM):
        mask = keep_best_scores(scores, kept, problem.allowed)
    else:
        keys = _keys(scores, problem.allowed).view(scores.shape)
        mask = _within(keep_highest_in_rows(keys, even_shares(kept, len(keys))[:, None]), problem.allowed)
    return Solution(problem.weight * mask, mask)


def _keys(scores: torch.Tensor, allowed: torch.Tensor | None) -> torch.Tensor:
    keys = sort_keys(scores, key_dtype_for([scores]), "a score").add_(1)
    return keys if allowed is None else keys.mul_(allowed.flatten())


def _within(mask: torch.Tensor, allowed: torch.Tensor | None) -> torch.Tensor:
    return mask if allowed is None else mask & allowed


def damped_factor(gram: torch.Tensor, damping: float) -> torch.Tensor:
    """Return the Cholesky factor of `gram + damping * I`, with ten times the damping after each failure."""
    diagonal = gram.diagonal()
    undamped = diagonal.clone()  # The damping is added in place, since a copy may take gigabytes.
    while True:
        diagonal.add_(damping)
        factor, failed = torch.linalg.cholesky_ex(gram)
        diagonal.copy_(undamped)
        if not failed:
            return factor  # type: ignore[no-any-return]
        damping *= 10
