"""Choosing a matrix's mask and its kept weights together, by ADMM.

The method is that of Boža, and of ALPS (Meng et al.). The problem is split in two, which take turns: a dense
matrix solves the least squares while it is pulled toward a sparse one, and the sparse one keeps its largest
entries. Their differences add up in a third matrix, which in the end makes them agree.
"""

import torch

from ..sparsities import NOfM
from .layer_problem import Kept, LayerProblem, Solution, damped_factor, keep_best_scores

# A few batches miss much of what a model will meet, and these three keep it from fitting them too closely.
# Each input counts as this much more active, as a share of the median input, since a quiet one may wake.
_UNSEEN_ACTIVITY = 0.5
# This holds weights near the dense ones. It and the pulls are for inputs that are scaled to a norm of 1.
DAMPING = 0.15
# How much of the earlier layers' error a layer tries to undo.
_DRIFT_SHARE = 0.75
# The strength of the pull in each round. It rises, so that the mask settles. The last round keeps the mask.
_PULLS = (0.1, 0.2, 0.4, 0.8, 1.6, 0.5)
_STEPS_A_ROUND = 5
# The sparsity rises along a cubic curve for this many steps.
_RAMP = 12
_SAMPLES = 2**15


def by_admm(problem: LayerProblem, kept: Kept) -> Solution:
    """Solve the problem. A step costs one product of the weight's shape with the Hessian's."""
    squares = problem.gram.diagonal()
    alive = squares[squares > 0]
    norms = (squares + _UNSEEN_ACTIVITY * (alive.median() if len(alive) else 1)).sqrt()
    gram = (problem.gram / norms).div_(norms[:, None])
    gram.diagonal().fill_(1 + DAMPING)
    sparse = problem.weight * norms
    goal = sparse @ gram
    if problem.drift is not None:
        goal.add_(problem.weight @ problem.drift / norms, alpha=_DRIFT_SHARE)
    differences, step, last_pull = torch.zeros_like(sparse), 0, _PULLS[0]
    last_choice = (len(_PULLS) - 1) * _STEPS_A_ROUND
    for pull in _PULLS:
        inverse = torch.cholesky_inverse(damped_factor(gram, pull))
        differences *= last_pull / pull
        last_pull = pull
        for _ in range(_STEPS_A_ROUND):
            step += 1
            dense = torch.addmm(differences, goal.add(sparse - differences, alpha=pull), inverse)
            if step < last_choice:
                mask = _rough_mask(dense, kept, problem.allowed, progress=min(1, step / _RAMP))
            elif step == last_choice:
                mask = keep_best_scores(dense, kept, problem.allowed)
            sparse = dense * mask
            differences = dense.sub_(sparse)
        del inverse  # It would stand beside the next factor and its inverse.
    return Solution(sparse / norms, mask)


def _rough_mask(
    dense: torch.Tensor, kept: Kept, allowed: torch.Tensor | None, progress: float
) -> torch.Tensor:
    """Return a mask of about the right count for this point of the ramp, with a threshold from a sample."""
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
