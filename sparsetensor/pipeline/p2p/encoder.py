"""Tensors into descriptions and bytes, for one peer. docs/architecture.md defines the format."""

import weakref
from typing import Any

import torch

from ...backends.interface import bits
from ...base import staging
from ...compat.torch_private import in_memory, is_lazy
from ...tensor import SparseTensor
from ...tensor.geometry import compact_strides, flatten_in
from ...tensor.packing import rearrange
from ...tensor.pattern import Pattern
from ...tensor.subclass import wrap
from . import nonzeros

# A peer keeps this much of patterns that no longer exist here, in case the same mask is made again.
_SPARE_BYTES = 64 * 2**20


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Detached, with no gaps, and as its bytes say. It shares the tensor's memory where it can."""
    if isinstance(tensor, SparseTensor):
        if tensor.dtype == tensor._packed.values.dtype and not tensor.is_meta:
            stride = compact_strides(tensor)
            return wrap(rearrange(tensor.detach(), stride), tensor.shape, stride)  # type: ignore[arg-type]
        tensor = tensor if tensor.is_meta else tensor.to_dense()
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not ordinary or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            "only a SparseTensor, or an ordinary dense tensor with values, can travel between ranks"
        )
    tensor = tensor.detach()
    return tensor if compact_strides(tensor) == tensor.stride() and not is_lazy(tensor) else in_memory(tensor)


def as_words(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.int64) if flat.itemsize > 8 else bits(flat)


class Encoder:
    def __init__(self, pack_zeros: bool, sends_cuda: bool) -> None:
        self._pack_zeros, self._sends_cuda = pack_zeros, sends_cuda
        # By digest, least recently sent first: what the peer holds, and its size.
        self._known: dict[str, tuple[weakref.ref[Pattern], int]] = {}

    def encode(self, tensor: torch.Tensor, remember: bool) -> tuple[list[Any], list[torch.Tensor]]:
        """The description of a snapshot, and the flat tensors that follow it."""
        if isinstance(tensor, SparseTensor):
            form, parts = self._sparse(tensor, remember)
        else:
            flat = flatten_in(tensor, tensor.stride())
            packed = nonzeros.compress(as_words(flat)) if self._pack_zeros and len(flat) else None
            form, parts = (["raw"], [flat]) if packed is None else (["nonzeros", len(packed[1])], [*packed])
        *masks, values = parts
        values = values if self._sends_cuda and values.is_cuda else staging.to_host(values)
        kind = str(tensor.dtype).removeprefix("torch.")
        description = [kind, tensor.shape, tensor.stride(), not tensor.is_cpu, form]
        return description, [*map(staging.to_host, masks), values]

    def _sparse(self, tensor: SparseTensor, remember: bool) -> tuple[list[Any], list[torch.Tensor]]:
        pattern, values = tensor._packed.pattern, tensor._packed.values
        key = pattern.digest[:16].hex()
        if pattern.full:
            return ["sparse", "full", pattern.nnz, None], [values]
        known = self._known.pop(key, None) is not None
        if known or remember:
            self._known[key] = weakref.ref(pattern), pattern.code.nbytes + 1000
        if known:
            return ["sparse", "known", pattern.nnz, key], [values]
        small = pattern.nnz * pattern.code.itemsize <= (pattern.numel + 7) // 8
        form = ["sparse", "indices" if small else "bitmask", pattern.nnz, key if remember else None]
        return form, [pattern.kept_indices() if small else pattern.to_bitmask(), values]

    def forgotten(self) -> list[str]:
        """The patterns that the peer may drop after this message."""
        spare, keys = 0, []
        for key, (pattern, nbytes) in reversed(list(self._known.items())):
            spare += nbytes if pattern() is None else 0
            if spare > _SPARE_BYTES and pattern() is None:
                keys.append(key)
                del self._known[key]
        return keys
