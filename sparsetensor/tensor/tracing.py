"""Support for `torch.compile`: flattening a SparseTensor into plain tensors, and rebuilding it.

A tracer sees a SparseTensor as a `Description` plus two tensors with symbolic lengths: its values and its
pattern's `code`, which is the mask encoded as a bitmask or as indices. Every function that launches a kernel
is a custom `sparsetensor::` op on those two tensors (see `pattern.custom_op`). Both encodings have the same
dtype, so the trace does not depend on the encoding. Like the backend and the route, the encoding is
determined inside the op, at run time.
"""

import hashlib
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ..compat.torch_private import is_fake
from .geometry import Geometry
from .parameter import become_parameter
from .pattern import Pattern
from .storage import CompilerInput, PackedStorage
from .tables import SHORTCUTS
from .view import PackedView, View

# The attributes through which the compiler reads a SparseTensor's values and its pattern's code.
_INNER_NAMES = ("_packed_values", "_packed_code")


class Description(NamedTuple):
    """What is needed, besides the two inner tensors, to rebuild a SparseTensor.

    Compiled code is reused for equal descriptions, so a description does not say which entries are kept.
    """

    numel: int
    full: bool
    mask_locked: bool
    is_parameter: bool
    # None for a tensor that views its whole storage.
    offset_and_dtype: tuple[int | torch.SymInt, torch.dtype] | None


def _describe(tensor: PackedView) -> Description:
    storage = tensor._packed
    return Description(
        numel=storage.pattern.numel,
        full=storage.pattern.full,
        mask_locked=storage.mask_locked,
        is_parameter=tensor._is_param,
        offset_and_dtype=None if tensor._order is not None else (tensor.storage_offset(), tensor.dtype),
    )


def refuse_onnx_export(tensor: PackedView) -> None:
    """Raise if `torch.onnx.export` is running, since ONNX has no op that unpacks a weight."""
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise RuntimeError(
            f"ONNX cannot hold {tensor._packed.describe()}, which is packed: "
            "call sparsetensor.densify(model) before torch.onnx.export"
        )


def flatten(tensor: PackedView) -> tuple[list[str], Description]:
    """Return the names of the tensor's two inner tensors, and the description needed to rebuild it."""
    if torch.compiler.is_exporting():  # This is quicker to ask, and compiled code flattens in every call.
        refuse_onnx_export(tensor)
    _prepare_compiler()
    return list(_INNER_NAMES), _describe(tensor)


def unflatten(
    kind: type[View],
    inner: dict[str, torch.Tensor],
    description: Description,
    size: Sequence[int],
    stride: Sequence[int],
) -> View:
    """Rebuild a tensor of the class `kind` from its inner tensors, which may be fake."""
    values, code = (inner[name] for name in _INNER_NAMES)
    numel, full = description.numel, description.full
    nnz = numel if full else values.shape[0] - 1
    if is_fake(code) or code.is_meta:
        pattern = Pattern.without_positions(code, numel, nnz, full=full)
        # The custom ops receive the symbolic length of the values, and not `nnz`, which is that length minus
        # one. In the backward pass, torch 2.11 cannot recover a symbol from the expression `symbol - 1`.
        pattern.slots = values.shape[0]
    else:
        pattern = Pattern.all_kept(numel, code.device) if full else Pattern.from_code(code, numel, nnz)
    storage_type = CompilerInput if is_fake(values) else PackedStorage
    storage = storage_type(pattern, values, mask_locked=description.mask_locked)
    if description.offset_and_dtype is None:
        tensor = kind._over(storage, size, stride)
    else:
        tensor = kind._over_part(storage, Geometry(size, stride, *description.offset_and_dtype))
    if description.is_parameter:  # It needs its hooks, so that the traced backward packs each gradient.
        vars(tensor)["_is_param"] = True
        become_parameter(tensor)
    return tensor


def cache_key(tensor: PackedView) -> str:
    """Return this tensor's part of the key in the compiler's disk cache."""
    inner = [(t.shape, t.dtype, t.device) for t in (tensor._packed.values, tensor._packed.pattern.code)]
    key = _source_digest(), _describe(tensor), tensor.shape, tensor.stride(), tensor.requires_grad, inner
    return hashlib.sha256(repr(key).encode()).hexdigest()


@cache
def _source_digest() -> str:
    """Return a hash of the package's source, so that a cached trace expires when the traced code changes."""
    # Hashing the whole package is simpler than knowing which files a trace runs through.
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@cache
def _prepare_compiler() -> None:
    """Register the shortcuts with the compiler, and mark the number of kept entries as dynamic.

    This imports the compiler, so it is delayed until the first `flatten`, which runs before any tracing.
    """
    torch.compiler.allow_in_graph(list(set(SHORTCUTS.values())))
    # A parameter's sizes are otherwise constants, so each different number of kept entries would recompile.
    config = torch.compiler.config
    # Match only a module's parameters, because Dynamo fails on optimizer state that has symbolic sizes.
    ours = [rf".*_parameters\[.*\.{name}" for name in _INNER_NAMES]
    config.dynamic_sources = ",".join(filter(None, [config.dynamic_sources, *ours]))
