"""What torch.compile needs: a SparseTensor as two plain tensors and a description, and back."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..compat.torch_private import is_fake
from .parameter import become_parameter
from .pattern import Pattern
from .storage import PackedStorage
from .subclass import SparseTensor, wrap, wrap_view
from .tables import SHORTCUTS, override

_INNER = ["_packed_values", "_packed_code"]


class _Description(NamedTuple):
    """Compiled code is reused for equal descriptions, so this says nothing of which entries are kept."""

    numel: int
    full: bool
    mask_locked: bool
    is_parameter: bool
    # For a tensor that is not the whole of its storage: its offset and dtype.
    view: tuple[Any, torch.dtype] | None


@override(SparseTensor.__tensor_flatten__)
def _flatten(tensor: SparseTensor) -> tuple[list[str], _Description]:
    _prepare_compiler()
    storage = tensor._packed
    view = None if tensor._order is not None else (tensor.storage_offset(), tensor.dtype)
    return list(_INNER), _Description(
        storage.pattern.numel, storage.pattern.full, storage.mask_locked, tensor._is_param, view
    )


@override(SparseTensor.__tensor_unflatten__)
def _unflatten(
    inner: dict[str, torch.Tensor], description: _Description, size: Any, stride: Any
) -> SparseTensor:
    values, code = (inner[name] for name in _INNER)
    numel, full, mask_locked, is_parameter, view = description
    nnz = numel if full else values.shape[0] - 1
    if is_fake(code) or code.is_meta:
        pattern = Pattern.fake(code, numel, nnz, full=full)
    else:
        pattern = Pattern.all_kept(numel, code.device) if full else Pattern.holding(code, numel, nnz)
    storage = PackedStorage(pattern, values, mask_locked=mask_locked)
    storage.traced_input = is_fake(values)
    tensor = wrap(storage, size, stride) if view is None else wrap_view(storage, size, stride, *view)
    if is_parameter:  # With its hooks, so that the traced backward packs each gradient as it appears.
        vars(tensor)["_is_param"] = True
        become_parameter(tensor)
    return tensor


@override(SparseTensor._stable_hash_for_caching)
def _cache_key(tensor: SparseTensor) -> str:
    inner = [(t.shape, t.dtype, t.device) for t in (tensor._packed_values, tensor._packed_code)]
    key = _source_digest(), _flatten(tensor)[1], tensor.shape, tensor.stride(), tensor.requires_grad, inner
    return hashlib.sha256(repr(key).encode()).hexdigest()


@cache
def _source_digest() -> str:
    """The compiler's disk cache holds what our rules traced to, so it must not outlive a change to them."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@cache
def _prepare_compiler() -> None:
    """Not at import, since it loads the compiler. It flattens a tensor before it traces any use of it."""
    torch.compiler.allow_in_graph(list(set(SHORTCUTS.values())))
    # A parameter's sizes are otherwise constants, and each layer's count of kept entries would recompile.
    config = torch.compiler.config
    # Only a module's parameters: Dynamo fails on an optimizer's tensors if their sizes are symbols.
    ours = [rf".*_parameters\[.*\.{name}" for name in _INNER]
    config.dynamic_sources = ",".join(filter(None, [config.dynamic_sources, *ours]))
