"""Overrides of the methods that access memory without an ATen op, such as `repr`, `numpy` and `tolist`."""

from typing import Any

import numpy as np
import torch

from ..subclass import SparseTensor
from ..tables import override
from ..view import dense_copy


@override(torch.Tensor.__repr__)
def _repr(tensor: SparseTensor, *, tensor_contents: str | None = None) -> str:
    contents = repr(dense_copy(tensor)).removeprefix("tensor(").removesuffix(")")
    details = "" if tensor._order is None else f", nnz={tensor.nnz}"
    if tensor.grad_fn is not None:
        details += f", grad_fn=<{type(tensor.grad_fn).__name__}>"
    elif tensor.requires_grad:
        details += ", requires_grad=True"
    text = "SparseTensor(" + contents.replace("\n ", "\n       ") + details + ")"
    return f"Parameter containing:\n{text}" if tensor._is_param else text


@override(torch.Tensor.__format__)
def _format(tensor: SparseTensor, spec: str) -> str:
    return format(tensor.item(), spec) if tensor.dim() == 0 else object.__format__(tensor, spec)


@override(torch.Tensor.to_dense)
def _to_dense(tensor: SparseTensor, *args: Any, **options: Any) -> torch.Tensor:
    return tensor.to_dense(*args, **options)


@override(torch.Tensor.tolist)
def _tolist(tensor: SparseTensor) -> object:
    return dense_copy(tensor).tolist()


@override(torch.Tensor.numpy)
def _numpy(tensor: SparseTensor, *, force: bool = False) -> np.ndarray:
    """Return a read-only copy, so that a write to the array raises an error instead of being lost."""
    array = tensor.to_dense().numpy(force=force)
    array.flags.writeable = False
    return array


@override(torch.Tensor.__array__)
def _array(tensor: SparseTensor, dtype: np.dtype | None = None) -> np.ndarray:
    return _numpy(tensor) if dtype is None else _numpy(tensor).astype(dtype, copy=False)


@override(torch.Tensor.__dlpack__)
def _dlpack(tensor: SparseTensor, **options: Any) -> object:
    if not options.get("copy"):
        raise BufferError(
            "a SparseTensor has no dense memory to share through DLPack: pass tensor.to_dense()"
        )
    return tensor.to_dense().__dlpack__(**options)


@override(torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_)
def _refuse_python_loops(*args: object) -> None:
    raise RuntimeError("apply_ and map_ need dense memory: call them on tensor.to_dense(), and copy_ it back")


@override(torch.Tensor.share_memory_)
def _share_memory(tensor: SparseTensor) -> SparseTensor:
    tensor._packed.values.share_memory_()
    return tensor


@override(torch.Tensor.is_shared)
def _is_shared(tensor: SparseTensor) -> bool:
    return tensor._packed.values.is_shared()
