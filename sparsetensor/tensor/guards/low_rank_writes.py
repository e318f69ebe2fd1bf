"""Prevents merging an adapter into a packed parameter, which would silently change the model's outputs.

Most writes that lose nonzeros to the mask initialise, rewind or perturb a weight, and training can continue
from the kept values. But merging an adapter, or splitting one off, is correct only if the whole update is
applied, so it raises an error. Such a write is recognised by its effect, whichever library makes it: it adds
a dense matrix of low rank.
"""

import math

import torch

from ...compat.callers import users_line
from ..view import PackedView, dense_copy

# The first test samples this many rows and columns. It detects a rank of up to three quarters of that.
_SAMPLE_SIDE = 384
_MIN_SIDE = 4
# The largest singular value of a low-rank change must exceed the one three quarters down the list by this
# factor. For random noise the ratio is about five.
_MIN_SINGULAR_VALUE_RATIO = 16


def refuse_low_rank_change(target: PackedView, new: torch.Tensor) -> None:
    """Raise if a parameter's `new` dense contents, which do not fit its mask, are the old plus an adapter.

    The test is slow, so a line of code that repeatedly writes to the same parameter is examined only once.
    """
    storage, line = target._packed, users_line()
    is_matrix = target.dim() > 1 and target.is_floating_point()
    if not is_matrix or storage.info is None or storage.frozen or storage.info.last_lossy_write == line:
        return
    # Adapters are usually computed in float32, whatever the weight's dtype.
    precision = max(torch.finfo(dtype).eps for dtype in (new.dtype, target.dtype, torch.float32))
    if _differ_by_low_rank(dense_copy(target).flatten(1), new.detach().flatten(1), precision, _SAMPLE_SIDE):
        raise RuntimeError(
            f"this write adds a matrix of low rank to {storage.describe()}, as when an adapter is merged or "
            "split off. The update would be lost at pruned positions, and the outputs would change. Nothing "
            "was written. Call sparsetensor.densify(model) first, or multiply the update by parameter.mask()"
        )
    storage.info.last_lossy_write = line


def _sample(matrix: torch.Tensor, side: int) -> torch.Tensor:
    """Return up to this many evenly spaced rows and columns, on the host."""
    rows, columns = (max(1, length // side) for length in matrix.shape)
    return matrix[::rows, ::columns][:side, :side].cpu().double()


def _differ_by_low_rank(
    whole_old: torch.Tensor, whole_new: torch.Tensor, precision: float, sample_side: int
) -> bool:
    """Return whether the change is a dense matrix of low rank, up to this relative rounding error."""
    old, new = _sample(whole_old, sample_side), _sample(whole_new, sample_side)
    changed = new != old
    rows, columns = changed.any(dim=1), changed.any(dim=0)
    old, new, changed = (matrix[rows][:, columns] for matrix in (old, new, changed))
    side = min(changed.shape)
    if side < _MIN_SIDE or changed.float().mean() < 0.5 or not old.any() or not new.isfinite().all():
        return False
    rounding = precision * (old.norm() + new.norm()) / math.sqrt(side) * 2
    if not rounding.isfinite() or _without_row_and_column_means(new).norm() <= rounding:
        return False  # The weight is being filled with a constant, a row or a column.
    singular_values = torch.linalg.svdvals(_without_row_and_column_means(new - old))
    largest, late = singular_values[0], singular_values[(side - 1) * 3 // 4]
    if late <= rounding < largest and largest > _MIN_SINGULAR_VALUE_RATIO * late:
        return True
    # A larger sample costs much more, so it is taken only if the change does not look like noise. The
    # relative variance of the squared singular values of a matrix of rank r exceeds that of noise by at least
    # `side / r`.
    squares, whole_side = singular_values.square(), min(whole_old.shape)
    spread = squares.var() / squares.mean().square() - side / max(changed.shape)
    may_be_adapter = (new - old).norm() < new.norm() and spread > side / whole_side
    if sample_side >= whole_side or not may_be_adapter:
        return False
    return _differ_by_low_rank(whole_old, whole_new, precision, 4 * sample_side)


def _without_row_and_column_means(matrix: torch.Tensor) -> torch.Tensor:
    """Remove any constant, row or column that broadcasting added, since it would look like rank 1."""
    matrix = matrix - matrix.mean(dim=0, keepdim=True)
    return matrix - matrix.mean(dim=1, keepdim=True)
