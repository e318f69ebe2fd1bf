"""`summary`: a report of the memory that weights, gradients and optimizer state take, packed and dense."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..base import text
from ..tensor import SparseTensor, raw
from . import sharded
from .flat_state import MASK_DIGEST_KEY
from .swapping import check_model


@dataclass(frozen=True)
class Row:
    """One parameter in a `Summary`.

    Attributes:
        name: its name in the model.
        shape: its dense shape.
        numel: how many entries it has, pruned ones included.
        nnz: how many of them are kept.
        packed_bytes: its current size, with its mask, any gradient and its optimizer state.
        dense_bytes: the size that the same tensors would have if they were dense.
    """

    name: str
    shape: tuple[int, ...]
    numel: int
    nnz: int
    packed_bytes: int
    dense_bytes: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summary`, which prints as a table.

    `rows` has one `Row` for each parameter. `numel`, `nnz`, `packed_bytes` and `dense_bytes` are their
    totals.
    """

    rows: tuple[Row, ...]
    numel: int
    nnz: int
    packed_bytes: int
    dense_bytes: int
    _counted: str

    @staticmethod
    def of(rows: Sequence[Row], counted: str) -> "Summary":
        """Add up the rows.

        Args:
            rows: one for each parameter.
            counted: what their bytes include, in words, for the table's last line.
        """
        numel, nnz = sum(row.numel for row in rows), sum(row.nnz for row in rows)
        packed, dense = sum(row.packed_bytes for row in rows), sum(row.dense_bytes for row in rows)
        return Summary(tuple(rows), numel, nnz, packed, dense, counted)

    def __repr__(self) -> str:
        header = ["parameter", "shape", "kept", "density", "packed", "dense"]
        body = [
            [text.printable(r.name), " x ".join(map(str, r.shape)), *_numeric_cells(r)] for r in self.rows
        ]
        lines = [text.table(header, body, ["total", "", *_numeric_cells(self)])]
        if self.numel:
            packed, dense = self.packed_bytes / self.numel, self.dense_bytes / self.numel
            lines.append(f"{packed:.2f} bytes per parameter (dense: {dense:.2f}), counting {self._counted}")
        return "\n".join(lines)


def summary(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Summary:
    """Return each parameter's density, and its bytes as stored and as they would be dense.

    The bytes count the tensors that exist now: weights, masks and any gradients. Memory that several
    parameters share is counted for the first of them. Under `fully_shard` or tensor parallelism, the bytes
    are this rank's. Under tensor parallelism, a packed weight's row also describes only this rank's shard.

    Args:
        model: a packed or dense model.
        optimizer: its state for the model's parameters is counted too.

    Returns:
        An object that prints as a table. It has the totals `numel`, `nnz`, `packed_bytes` and `dense_bytes`,
        and `rows`, each with those four, a `name` and a `shape`.

    Example:
        >>> model = st.sparsify(nn.Linear(100, 100), {"weight": torch.eye(100)})
        >>> [(row.name, row.nnz, row.dense_bytes) for row in st.summary(model).rows]
        [('weight', 100, 40000), ('bias', 100, 400)]
    """
    check_model(model)
    rows = []
    seen: set[Hashable] = set()
    counted = {"weights": None}  # An ordered set of the kinds of tensor that exist.
    infos = sharded.packing_infos_by_id(model)
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is lazy and has no size yet: run one forward pass first")
        state = list(_tensors_in(optimizer.state.get(parameter))) if optimizer is not None else []
        grads = list(_tensors_in(parameter.grad))
        if grads:
            counted["gradients"] = None
        if state:
            counted["optimizer state"] = None
        tensors = [sharded.local_part(tensor) for tensor in (parameter, *grads, *state)]
        shown = tensors[0] if isinstance(tensors[0], SparseTensor) else parameter
        shape, nnz = shown.shape, shown.nnz if isinstance(shown, SparseTensor) else shown.numel()
        packed = sum(_stored_bytes(tensor, seen) for tensor in tensors)
        dense = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if isinstance(shown, SparseTensor) and state and MASK_DIGEST_KEY in optimizer.state[parameter]:  # type: ignore[union-attr]
            # This state is for the kept values alone, so its dense size is scaled up.
            state_bytes = sum(tensor.nbytes for tensor in state)
            dense += state_bytes * shown.numel() // max(1, nnz) - state_bytes
        if (info := infos.get(id(parameter))) is not None:
            # Under `fully_shard` these tensors hold only kept values, so the dense size is scaled up.
            shape, nnz = info.shape, info.pattern.nnz
            value_bytes = sum(tensor.nbytes for tensor in tensors if tensor.dim())
            dense += value_bytes * shape.numel() // max(1, info.pattern.slots) - value_bytes
            packed += 0 if info.pattern in seen else info.pattern.nbytes
            seen.add(info.pattern)
        rows.append(Row(name, tuple(shape), shape.numel(), nnz, packed, dense))
    return Summary.of(rows, ", ".join(counted))


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in a value, looking inside dicts, lists, tuples and quantized tensors."""
    if isinstance(value, torch.Tensor):
        flatten = getattr(value, "__tensor_flatten__", None)
        if flatten is None or isinstance(value, SparseTensor) or sharded.local_part(value) is not value:
            yield value
        else:
            yield from _tensors_in([getattr(value, name) for name in flatten()[0]])
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _stored_bytes(tensor: torch.Tensor, seen: set[Hashable]) -> int:
    """Return a tensor's bytes, without any storage or mask that is in `seen`, and add those to `seen`."""
    if tensor.is_sparse:
        return tensor.coalesce().indices().nbytes + tensor.coalesce().values().nbytes
    if not isinstance(tensor, SparseTensor):
        return tensor.nbytes
    values, pattern = raw.values(tensor), raw.pattern(tensor)
    parts = {id(values): values.nbytes, id(pattern): pattern.nbytes}
    new = sum(nbytes for part, nbytes in parts.items() if part not in seen)
    seen.update(parts)
    return new


def _numeric_cells(row: Row | Summary) -> list[str]:
    density = f"{row.nnz / row.numel:.1%}" if row.numel else "-"
    return [f"{row.nnz:,}", density, text.size(row.packed_bytes), text.size(row.dense_bytes)]
