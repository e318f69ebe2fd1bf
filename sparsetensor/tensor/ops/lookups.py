"""An embedding lookup in a packed matrix, and its backward, on plain tensors and by either route."""

import torch
import torch.nn.functional as F

from ...backends import Matrix
from ...backends.routes import sparse_kernels
from ...compat.torch_private import in_memory
from ..pattern import Pattern, opaque
from .products import gather_part

_MATRIX = "SymInt start, SymInt rows, SymInt columns"


def _checked(ids: torch.Tensor, rows: int) -> torch.Tensor:
    ids = in_memory(ids.long())
    lowest, highest = map(int, torch.aminmax(ids)) if ids.numel() else (0, 0)
    if lowest < 0 or highest >= rows:
        raise IndexError(f"index out of range in self: ids run from {lowest} to {highest}, for {rows} rows")
    return ids


@opaque(
    f"(Tensor values, Tensor ids, {_MATRIX}) -> Tensor",
    lambda nnz, values, ids, start, rows, columns: values.new_empty((*ids.shape, columns)),
)
def lookup(
    pattern: Pattern, values: torch.Tensor, ids: torch.Tensor, start: int, rows: int, columns: int
) -> torch.Tensor:
    kernels = sparse_kernels(pattern.device)
    if kernels is None:
        return F.embedding(ids, pattern.scatter(values, start, start + rows * columns).view(rows, columns))
    pattern.check(values, pattern.slots)
    out = values.new_empty((*ids.shape, columns))
    kernels.look_up(Matrix(pattern, in_memory(values), start, rows, columns), _checked(ids, rows), out)
    return out


@opaque(
    f"(Tensor grad, Tensor ids, int skip, {_MATRIX}) -> Tensor",
    lambda nnz, grad, *_: grad.new_empty(nnz + 1),
)
def lookup_backward(
    pattern: Pattern, grad: torch.Tensor, ids: torch.Tensor, skip: int, start: int, rows: int, columns: int
) -> torch.Tensor:
    """The gradient for the values. Row `skip`, the padding, gets none."""
    kernels = sparse_kernels(pattern.device)
    if kernels is None or grad.shape != (*ids.shape, columns):
        return gather_part(
            pattern, torch.ops.aten.embedding_dense_backward(grad, ids, rows, skip, False), start
        )
    values = grad.new_zeros(pattern.slots)
    kernels.sum_rows(
        Matrix(pattern, values, start, rows, columns), _checked(ids, rows), in_memory(grad), skip
    )
    return values
