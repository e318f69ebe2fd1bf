"""Refusing a write that merges an adapter into a packed parameter, or splits one off.

Most writes that lose nonzeros to the mask initialise, rewind or perturb a weight, and training goes on from
what is kept. An adapter's author counts on the whole sum instead. Its write is told from the others by what
it does, whoever makes it: it adds a dense matrix of low rank.
"""

import math

import torch

from ..compat.callers import users_line
from .view import PackedView, dense_copy

# So many rows and columns are examined, which finds a rank of up to three quarters as many.
_SAMPLE_SIDE = 384
_SHORTEST_SIDE = 4
# In noise, the largest singular value is about five times the one that is compared with it.
_LEAST_GAP = 16


def refuse_low_rank_change(target: PackedView, new: torch.Tensor) -> None:
    """Raise if a parameter's new dense contents, which do not fit its mask, are its old ones plus an adapter.

    This takes milliseconds, so a line that writes to the same parameter again and again is examined once.
    """
    storage, line = target._packed, users_line()
    is_matrix = target.dim() > 1 and target.is_floating_point()
    if not (is_matrix and storage.of_parameter) or storage.frozen or storage.last_lossy_write == line:
        return
    # Adapters are usually computed in float32, whatever the weight's dtype.
    precision = max(torch.finfo(dtype).eps for dtype in (new.dtype, target.dtype, torch.float32))
    if _differ_by_low_rank(_sample(dense_copy(target)), _sample(new), precision):
        raise RuntimeError(
            f"this write adds a matrix of low rank to {storage.describe()}, as when an adapter is merged or "
            "split off. Its part at pruned positions would be lost, and the outputs would change. Nothing "
            "was written. Call sparsetensor.densify(model) first, or multiply the update by parameter.mask()"
        )
    storage.last_lossy_write = line


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return evenly spaced rows and columns of the tensor, taken as a matrix, on the host."""
    matrix = tensor.detach().flatten(1)
    rows, columns = (max(1, length // _SAMPLE_SIDE) for length in matrix.shape)
    return matrix[::rows, ::columns][:_SAMPLE_SIDE, :_SAMPLE_SIDE].cpu().double()


def _differ_by_low_rank(old: torch.Tensor, new: torch.Tensor, precision: float) -> bool:
    """Return whether `new - old` is a dense matrix of low rank, up to this relative rounding error."""
    changed = new != old
    rows, columns = changed.any(dim=1), changed.any(dim=0)
    old, new, changed = (matrix[rows][:, columns] for matrix in (old, new, changed))
    side = min(changed.shape)
    if side < _SHORTEST_SIDE or changed.float().mean() < 0.5 or not old.any() or not new.isfinite().all():
        return False
    rounding = precision * (old.norm() + new.norm()) / math.sqrt(side) * 2
    if not rounding.isfinite() or _without_broadcasts(new).norm() <= rounding:
        return False  # The weight is being filled.
    singular_values = torch.linalg.svdvals(_without_broadcasts(new - old))
    largest, late = singular_values[0], singular_values[(side - 1) * 3 // 4]
    return bool(late <= rounding < largest and largest > _LEAST_GAP * late)


def _without_broadcasts(matrix: torch.Tensor) -> torch.Tensor:
    """Remove what a constant, a row or a column has added. Those have rank one too, but are no adapters."""
    matrix = matrix - matrix.mean(dim=0, keepdim=True)
    return matrix - matrix.mean(dim=1, keepdim=True)
