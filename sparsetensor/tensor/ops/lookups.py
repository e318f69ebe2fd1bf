"""The forward and backward of an embedding lookup in a packed matrix, as functions of plain tensors.

They use the backend's lookup kernels if there are any, and otherwise a temporary dense matrix.
"""

import torch
import torch.nn.functional as F

from ...backends import Matrix
from ...backends.routes import lookup_kernels
from ...compat.torch_private import materialized
from ..pattern import Pattern, custom_op
from .dense_products import gather_part

_MATRIX_SCHEMA = "SymInt start, SymInt rows, SymInt columns"


def _checked_ids(ids: torch.Tensor, rows: int) -> torch.Tensor:
    """Return the ids as contiguous int64. Raise if any is out of range, because kernels do not check."""
    ids = materialized(ids.long())
    lowest, highest = map(int, torch.aminmax(ids)) if ids.numel() else (0, 0)
    if lowest < 0 or highest >= rows:
        raise IndexError(f"index out of range in self: ids run from {lowest} to {highest}, for {rows} rows")
    return ids


@custom_op(
    f"(Tensor values, Tensor ids, {_MATRIX_SCHEMA}) -> Tensor",
    lambda nnz, values, ids, start, rows, columns: values.new_empty((*ids.shape, columns)),
)
def lookup(
    pattern: Pattern, values: torch.Tensor, ids: torch.Tensor, start: int, rows: int, columns: int
) -> torch.Tensor:
    """Return `W[ids]`, for the matrix W that begins at entry `start` of the packed buffer."""
    kernels = lookup_kernels(pattern.device)
    if kernels is None:
        return F.embedding(ids, pattern.scatter(values, start, start + rows * columns).view(rows, columns))
    pattern.check(values, pattern.slots)
    out = values.new_empty((*ids.shape, columns))
    kernels.look_up(Matrix(pattern, materialized(values), start, rows, columns), _checked_ids(ids, rows), out)
    return out


@custom_op(
    f"(Tensor grad, Tensor ids, int padding_id, {_MATRIX_SCHEMA}) -> Tensor",
    lambda nnz, grad, *_: grad.new_empty(nnz + 1),
)
def lookup_backward(
    pattern: Pattern,
    grad: torch.Tensor,
    ids: torch.Tensor,
    padding_id: int,
    start: int,
    rows: int,
    columns: int,
) -> torch.Tensor:
    """Return the gradient of `lookup` for the values. Row `padding_id` gets no gradient; -1 means no row."""
    kernels = lookup_kernels(pattern.device)
    if kernels is None or grad.shape != (*ids.shape, columns):
        return gather_part(pattern, dense_lookup_backward(grad, ids, rows, padding_id), start)
    values = grad.new_zeros(pattern.slots)
    kernels.sum_rows(
        Matrix(pattern, values, start, rows, columns), _checked_ids(ids, rows), materialized(grad), padding_id
    )
    return values


def dense_lookup_backward(grad: torch.Tensor, ids: torch.Tensor, rows: int, padding_id: int) -> torch.Tensor:
    """Return the gradient for the whole matrix, as a dense embedding computes it."""
    return torch.ops.aten.embedding_dense_backward(
        grad, ids, num_weights=rows, padding_idx=padding_id, scale_grad_by_freq=False
    )
