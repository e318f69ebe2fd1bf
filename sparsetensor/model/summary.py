"""`summary`: what a model's training state takes, packed and dense."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..base import text
from ..tensor import SparseTensor
from . import sharded
from .swapping import check_model


@dataclass(frozen=True)
class Row:
    """One parameter. Bytes count it, its gradient if it has one now, and its optimizer state."""

    name: str
    shape: tuple[int, ...]
    numel: int
    nnz: int
    packed_bytes: int
    dense_bytes: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. `rows` has one entry a parameter, and the other fields are their totals."""

    rows: tuple[Row, ...]
    numel: int
    nnz: int
    packed_bytes: int
    dense_bytes: int
    _counted: str

    @staticmethod
    def of(rows: Sequence[Row], counted: str) -> "Summary":
        numel, nnz = sum(row.numel for row in rows), sum(row.nnz for row in rows)
        packed, dense = sum(row.packed_bytes for row in rows), sum(row.dense_bytes for row in rows)
        return Summary(tuple(rows), numel, nnz, packed, dense, counted)

    def __repr__(self) -> str:
        header = ["parameter", "shape", "kept", "density", "packed", "dense"]
        body = [[text.printable(r.name), " x ".join(map(str, r.shape)), *_figures(r)] for r in self.rows]
        lines = [text.table(header, body, ["total", "", *_figures(self)])]
        if self.numel:
            packed, dense = self.packed_bytes / self.numel, self.dense_bytes / self.numel
            lines.append(f"{packed:.2f} bytes a parameter (dense: {dense:.2f}), counting {self._counted}")
        return "\n".join(lines)


def summary(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Summary:
    """Each parameter's density, and its bytes as stored and as they would be dense.

    Bytes are what exists now: weights, masks, any gradients, and the state of `optimizer`. What several
    parameters share is counted at the first. After `fully_shard`, bytes are this rank's.
    """
    check_model(model)
    rows = []
    seen: set[Any] = set()
    counted, layouts = {"weights": None}, sharded.layouts(model)
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is lazy and has no size yet: run one forward pass first")
        state = list(_tensors(optimizer.state.get(parameter))) if optimizer is not None else []
        grads = list(_tensors(parameter.grad))
        counted.update(
            {kind: None for kind, some in (("gradients", grads), ("optimizer state", state)) if some}
        )
        tensors = [sharded.local(tensor) for tensor in (parameter, *grads, *state)]
        nnz = parameter.nnz if isinstance(parameter, SparseTensor) else parameter.numel()
        packed = sum(_stored_bytes(tensor, seen) for tensor in tensors)
        dense = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        shape = parameter.shape
        if (layout := layouts.get(id(parameter))) is not None:
            shape, nnz = layout.shape, layout.pattern.nnz
            vectors = sum(tensor.nbytes for tensor in tensors if tensor.dim())
            dense += vectors * shape.numel() // max(1, parameter.numel()) - vectors
            packed += 0 if layout.pattern in seen else layout.pattern.nbytes
            seen.add(layout.pattern)
        rows.append(Row(name, tuple(shape), shape.numel(), nnz, packed, dense))
    return Summary.of(rows, ", ".join(counted))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _stored_bytes(tensor: torch.Tensor, seen: set[Any]) -> int:
    if tensor.is_sparse:
        return tensor.coalesce().indices().nbytes + tensor.coalesce().values().nbytes
    if not isinstance(tensor, SparseTensor):
        return tensor.nbytes
    storage = tensor._packed
    parts = {storage: storage.values.nbytes, storage.pattern: storage.pattern.nbytes}
    new = sum(nbytes for part, nbytes in parts.items() if part not in seen)
    seen.update(parts)
    return new


def _figures(row: Row | Summary) -> list[str]:
    density = f"{row.nnz / row.numel:.1%}" if row.numel else "-"
    return [f"{row.nnz:,}", density, text.size(row.packed_bytes), text.size(row.dense_bytes)]
