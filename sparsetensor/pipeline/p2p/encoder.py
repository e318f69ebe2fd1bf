"""Encoding tensors as descriptions and bytes. docs/architecture.md defines the format."""

import weakref
from typing import NamedTuple

import torch

from ...backends.interface import bits
from ...base import staging
from ...compat.torch_private import awaited, has_deferred_op, materialized
from ...tensor import SparseTensor, raw
from ...tensor.geometry import compact_strides, flatten_in
from ...tensor.pattern import Pattern
from . import nonzeros
from .options import ChannelOptions

# A peer keeps this much of patterns that no longer exist here, in case the same mask is made again.
SPARE_BYTES = 64 * 2**20


def sendable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor detached, without gaps in memory, and with any lazy negation or zero written out.

    The result shares the tensor's memory where it can. Raise TypeError for a tensor that cannot travel.
    """
    if isinstance(tensor, SparseTensor):
        if tensor.dtype == raw.values(tensor).dtype and not tensor.is_meta:
            stride = compact_strides(tensor)
            return raw.in_order(tensor.detach(), stride)  # type: ignore[arg-type]
        tensor = tensor if tensor.is_meta else tensor.to_dense()
    tensor = awaited(tensor).detach()  # A parameter, or a step's loss, becomes a plain tensor.
    ordinary = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not ordinary or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            "only a SparseTensor, or an ordinary dense tensor with values, can travel between ranks"
        )
    return (
        tensor
        if compact_strides(tensor) == tensor.stride() and not has_deferred_op(tensor)
        else materialized(tensor)
    )


def as_words(flat: torch.Tensor) -> torch.Tensor:
    """View a flat tensor as integers, so that -0.0 counts as nonzero. A complex128 gives two of them."""
    return flat.view(torch.int64) if flat.itemsize > 8 else bits(flat)


def cached_bytes(pattern: Pattern) -> int:
    """Return about how much memory it takes to keep a pattern."""
    return pattern.code.nbytes + 1000


class _CachedPattern(NamedTuple):
    """A pattern that the peer holds, and about how many bytes that costs it."""

    pattern: weakref.ref[Pattern]
    nbytes: int


class Encoder:
    """Encodes the tensors that go to one peer, and knows which masks that peer has cached.

    Attributes:
        gpu: the GPU from which the transport reaches the peer, or None if all goes through the host.
    """

    def __init__(self, options: ChannelOptions) -> None:
        self._options = options
        self.gpu: torch.device | None = None
        # The key is a pattern's digest. The least recently sent comes first.
        self._cached: dict[str, _CachedPattern] = {}

    def encode(self, tensor: torch.Tensor, *, cache_mask: bool) -> tuple[list[object], list[torch.Tensor]]:
        """Return the description of a `sendable` tensor, and the flat tensors that follow it on the wire.

        With `cache_mask`, the peer keeps a SparseTensor's mask, so that it need not be sent again.
        """
        if isinstance(tensor, SparseTensor):
            form, parts = self._sparse(tensor, cache_mask=cache_mask)
        else:
            flat = flatten_in(tensor, tensor.stride())
            packed = nonzeros.compress(as_words(flat)) if self._options.pack_zeros and flat.numel() else None
            if packed is None:
                form, parts = ["raw"], [flat]
            else:
                bitmask, values = packed
                form, parts = ["nonzeros", len(values)], [bitmask, values]
        if not tensor.is_cpu:
            parts = [staging.to_host(part) if self.gpu is None else part.to(self.gpu) for part in parts]
        dtype = str(tensor.dtype).removeprefix("torch.")
        description = [dtype, tensor.shape, tensor.stride(), not tensor.is_cpu, form]
        return description, parts

    def _sparse(self, tensor: SparseTensor, *, cache_mask: bool) -> tuple[list[object], list[torch.Tensor]]:
        """Return a SparseTensor's form and parts: its values, after its mask if the peer needs that."""
        pattern, values = raw.pattern(tensor), raw.values(tensor)
        key = pattern.digest[:16].hex()
        if pattern.full:
            return ["sparse", "full", pattern.nnz, None], [values]
        known = self._cached.pop(key, None) is not None
        if known or cache_mask:
            self._cached[key] = _CachedPattern(weakref.ref(pattern), cached_bytes(pattern))
        if known:
            return ["sparse", "known", pattern.nnz, key], [values]
        small = pattern.nnz * pattern.code.itemsize <= (pattern.numel + 7) // 8
        form: list[object] = [
            "sparse",
            "indices" if small else "bitmask",
            pattern.nnz,
            key if cache_mask else None,
        ]
        return form, [pattern.kept_indices() if small else pattern.to_bitmask(), values]

    def evict_patterns(self) -> list[str]:
        """Drop the oldest patterns that no longer exist here, and return their keys for the peer to drop."""
        spare, keys = 0, []
        for key, (pattern, nbytes) in reversed(list(self._cached.items())):
            spare += nbytes if pattern() is None else 0
            if spare > SPARE_BYTES and pattern() is None:
                keys.append(key)
                del self._cached[key]
        return keys
