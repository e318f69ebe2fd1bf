"""SparseGPT (Frantar and Alistarh): prune column by column, and adjust the later columns to compensate."""

import math

import torch

from ..sparsities import NOfM
from .layer_problem import Kept, LayerProblem, Solution, damped_factor, keep_best_scores

# Both values are the paper's. The damping is a fraction of the mean of the Hessian's diagonal. It handles
# dead inputs and a singular Hessian.
DAMPING = 0.01
PANEL = 128


def by_sparsegpt(problem: LayerProblem, kept: Kept, panel: int = PANEL) -> Solution:
    """Solve the problem, ignoring its drift. Choose the mask `panel` columns at a time, or m for "n:m".

    With `U.T @ U` the inverse Hessian and U upper triangular, zeroing `w[j]` while the earlier columns stay
    fixed costs `(w[j] / U[j, j]) ** 2`, and the best change to the later ones is `-w[j] / U[j, j] * U[j]`.
    """
    gram, (_, inputs) = problem.gram, problem.weight.shape
    # The Hessian's factor in reverse order, inverted, is U. That takes one factorization and no inverse.
    factor = damped_factor(gram.flip(0, 1), DAMPING * (gram.diagonal().mean().item() or 1)).flip(0, 1)
    upper = torch.linalg.solve_triangular(
        factor, torch.diag(torch.ones_like(gram[0])), upper=True
    ).contiguous()
    del factor
    pivots = upper.diagonal()
    importance = (gram.diagonal() > 0) / pivots  # The weights of a dead input are pruned first.
    columns = problem.weight.T.clone(memory_format=torch.contiguous_format)
    mask = torch.empty_like(columns, dtype=torch.bool)
    at_once = kept.m if isinstance(kept, NOfM) else panel
    panel = at_once * math.ceil(panel / at_once)
    for start in range(0, inputs, panel):
        end = min(start + panel, inputs)
        errors = torch.empty_like(columns[start:end])
        for column in range(start, end):
            if column % at_once == 0:
                chosen = slice(column, min(column + at_once, inputs))
                share = kept if isinstance(kept, NOfM) else _share(problem, kept, mask[:column], chosen)
                allowed = None if problem.allowed is None else problem.allowed[:, chosen]
                mask[chosen] = keep_best_scores(columns[chosen].T * importance[chosen], share, allowed).T
            error = torch.div(
                columns[column].masked_fill(mask[column], 0), pivots[column], out=errors[column - start]
            )
            columns[column + 1 : end].addr_(upper[column, column + 1 : end], error, alpha=-1)
        columns[end:].addmm_(upper[start:end, end:].T, errors, alpha=-1)
    return Solution((columns * mask).T, mask.T)


def _share(problem: LayerProblem, kept: int, earlier: torch.Tensor, chosen: slice) -> int:
    """Return how many entries of these columns to keep: their proportional share of the remaining count."""
    remaining = (
        problem.weight[:, chosen.start :] if problem.allowed is None else problem.allowed[:, chosen.start :]
    )
    count = torch.numel if problem.allowed is None else torch.count_nonzero
    here, in_all = int(count(remaining[:, : chosen.stop - chosen.start])), int(count(remaining))
    return (kept - int(earlier.count_nonzero())) * here // max(1, in_all)
