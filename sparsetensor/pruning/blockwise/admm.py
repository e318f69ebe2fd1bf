"""Choosing a matrix's mask and its kept weights together, by the alternating direction method (ADMM).

The method is that of Boža, and of ALPS (Meng et al.). It fits a layer so that, on the pruned model's inputs,
the layer produces the dense model's outputs. Each step has three parts:

1. A dense matrix solves the least-squares problem, with a penalty that pulls it toward a sparse matrix.
2. The sparse matrix keeps the largest entries of the dense matrix.
3. A third matrix, the dual variable, accumulates their differences, which makes them agree in the end.

What limits accuracy most is that a few calibration batches miss much of what a model will meet. Three
measures keep the solver from overfitting them: it treats each input feature as somewhat more active than it
was seen to be, it damps the weights toward their dense values, and it corrects only three quarters of the
earlier layers' error. The first two also handle dead inputs and a singular Hessian.
"""

import torch

from ..sparsities import NOfM
from .layer_problem import Kept, LayerProblem, Solution, damped_factor, keep_best_scores

# Added to each input feature's sum of squares, as a fraction of the median sum, since a feature that is quiet
# in calibration may be active later.
_UNSEEN_ACTIVITY = 0.5
# Holds the weights near their dense values. This and the penalties assume input features of norm 1.
DAMPING = 0.15
# The fraction of the earlier layers' error that a layer tries to correct.
_DRIFT_SHARE = 0.75
# The ADMM penalty of each round. It rises so that the mask settles. The last round runs with a fixed mask.
_PENALTIES = (0.1, 0.2, 0.4, 0.8, 1.6, 0.5)
_STEPS_PER_ROUND = 5
# The sparsity rises along a cubic curve for this many steps.
_RAMP = 12
_SAMPLES = 2**15


def by_admm(problem: LayerProblem, kept: Kept) -> Solution:
    """Solve the problem. A step costs one matmul: (outputs, inputs) times (inputs, inputs)."""
    squares = problem.gram.diagonal()
    alive = squares[squares > 0]
    norms = (squares + _UNSEEN_ACTIVITY * (alive.median() if len(alive) else 1)).sqrt()
    gram = (problem.gram / norms).div_(norms[:, None])
    gram.diagonal().fill_(1 + DAMPING)
    sparse = problem.weight * norms
    goal = sparse @ gram
    if problem.drift is not None:
        goal.add_(problem.weight @ problem.drift / norms, alpha=_DRIFT_SHARE)
    dual, step, last_penalty = torch.zeros_like(sparse), 0, _PENALTIES[0]
    last_mask_step = (len(_PENALTIES) - 1) * _STEPS_PER_ROUND
    for penalty in _PENALTIES:
        inverse = torch.cholesky_inverse(damped_factor(gram, penalty))
        dual *= last_penalty / penalty
        last_penalty = penalty
        for _ in range(_STEPS_PER_ROUND):
            step += 1
            dense = torch.addmm(dual, goal.add(sparse - dual, alpha=penalty), inverse)
            if step < last_mask_step:
                mask = _rough_mask(dense, kept, problem.allowed, progress=min(1, step / _RAMP))
            elif step == last_mask_step:
                mask = keep_best_scores(dense, kept, problem.allowed)
            sparse = dense * mask
            dual = dense.sub_(sparse)
        del inverse  # Free it before the next round allocates a Cholesky factor and a new inverse.
    return Solution(sparse / norms, mask)


def _rough_mask(
    dense: torch.Tensor, kept: Kept, allowed: torch.Tensor | None, progress: float
) -> torch.Tensor:
    """Return a mask of about the right sparsity for this point of the ramp, by a sampled threshold."""
    scores = dense.abs() if allowed is None else dense.abs().mul_(allowed)
    if isinstance(kept, NOfM):  # The n best of each group are safe, and the ramp removes the others.
        groups = scores.reshape(-1, kept.m)
        lowest_safe = groups.topk(kept.n, sorted=False).values.amin(1, keepdim=True)
        safe = (groups >= lowest_safe).view(scores.shape) & (scores > 0)
        if progress == 1:
            return safe
        scores.masked_fill_(safe, torch.finfo(scores.dtype).max)
    sparsity = 1 - (kept.n / kept.m if isinstance(kept, NOfM) else kept / scores.numel())
    sample = scores.flatten()
    if len(sample) > _SAMPLES:
        generator = torch.Generator().manual_seed(0)
        sample = sample[torch.randint(len(sample), (_SAMPLES,), generator=generator, device="cpu")]
    dropped = round(len(sample) * sparsity * (1 - (1 - progress) ** 3))
    return scores > (sample.kthvalue(dropped).values if dropped else 0)
