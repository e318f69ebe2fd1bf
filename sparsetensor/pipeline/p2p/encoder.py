"""How the wire format encodes one tensor. `envelopes.py` defines the message around the tensors.

A tensor is sent as a JSON description and a few flat buffers, called parts. The description is `[dtype,
shape, strides, from_accelerator, form]`. `dtype` is a name such as "float32". The strides leave no gaps, and
all entries and positions below are in memory order. If `from_accelerator` is true, the tensor arrives on the
receiving channel's device, and otherwise on the CPU. The form determines the parts:

    form                              parts
    ["raw"]                           all entries
    ["nonzeros", count]               a bitmask of the nonzero words, padded to a multiple of 8 bytes;
                                      those `count` words
    ["sparse", "indices", nnz, key]   the kept positions, ascending; the values
    ["sparse", "bitmask", nnz, key]   a bitmask of the kept positions, padded to a whole byte; the values
    ["sparse", "known", nnz, key]     the values. The receiver has cached the mask under `key`
    ["sparse", "full", nnz, null]     all entries of a SparseTensor that keeps every position

- A bitmask has the lowest bit of each byte first, and is padded with zeros.
- A word is an entry viewed as an integer, so it is nonzero if any bit is set. A complex128 is two words.
- Positions are int32, or int64 if the tensor has 2**31 entries or more.
- The values of a SparseTensor are its `nnz` kept entries and then its background, which is the value of every
  pruned position.
- A mask is sent as indices or as a bitmask, whichever is smaller. Unless `key` is null, the receiver caches
  the mask under `key` until a later message evicts it. The key is the first 16 bytes of the mask's digest, in
  hex.

The parts of a tensor on a GPU stay there if NCCL or CUDA-aware MPI connects the two ranks. Otherwise they are
copied through host memory. The receiver validates every description, and checks every mask on the host,
before a kernel sees the data.
"""

import torch

from ...backends.interface import bits
from ...base import staging
from ...compat.torch_private import has_deferred_op, materialized, wait_for_collective
from ...tensor import SparseTensor, raw
from ...tensor.geometry import compact_strides, flatten_in
from . import nonzeros

# A peer caches the most recently sent masks up to this many bytes, and always the latest mask.
MASK_CACHE_BYTES = 64 * 2**20
# The approximate size of a cached pattern without its tensors.
_PATTERN_OVERHEAD_BYTES = 1000


def sendable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor detached, without gaps in memory, and with any lazy negation or zero applied.

    The result shares the tensor's memory where possible. Raise TypeError if the tensor cannot be sent.
    """
    if isinstance(tensor, SparseTensor):
        if tensor.dtype == raw.values(tensor).dtype and not tensor.is_meta:
            stride = compact_strides(tensor)
            return raw.in_order(tensor.detach(), stride)  # type: ignore[arg-type]
        tensor = tensor if tensor.is_meta else tensor.to_dense()
    tensor = wait_for_collective(tensor).detach()  # A parameter, or a step's loss, becomes a plain tensor.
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
    """View a flat tensor as integers, so that -0.0 counts as nonzero. A complex128 becomes two int64."""
    return flat.view(torch.int64) if flat.itemsize > 8 else bits(flat)


class Encoder:
    """Encodes the tensors that are sent to one peer, and tracks which masks that peer has cached.

    Attributes:
        gpu: the GPU from which the transport sends directly, or None if all parts go through host memory.
    """

    def __init__(self, *, pack_zeros: bool) -> None:
        self._pack_zeros = pack_zeros
        self.gpu: torch.device | None = None
        # The bytes of each mask in the peer's cache, by key, with the least recently sent mask first.
        self._cached: dict[str, int] = {}

    def encode(self, tensor: torch.Tensor, *, cache_mask: bool) -> tuple[list[object], list[torch.Tensor]]:
        """Return the description and the parts of a tensor that `sendable` has prepared.

        With `cache_mask`, the peer caches a SparseTensor's mask, so that it need not be sent again.
        """
        if isinstance(tensor, SparseTensor):
            form, parts = self._sparse(tensor, cache_mask=cache_mask)
        else:
            flat = flatten_in(tensor, tensor.stride())
            packed = nonzeros.compress(as_words(flat)) if self._pack_zeros and flat.numel() else None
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
        """Return a SparseTensor's form and parts: its mask, unless the peer has it, and its values."""
        pattern, values = raw.pattern(tensor), raw.values(tensor)
        key = pattern.digest[:16].hex()
        if pattern.full:
            return ["sparse", "full", pattern.nnz, None], [values]
        known = self._cached.pop(key, None) is not None
        if known or cache_mask:
            self._cached[key] = pattern.code.nbytes + _PATTERN_OVERHEAD_BYTES
        if known:
            return ["sparse", "known", pattern.nnz, key], [values]
        as_indices = pattern.nnz * pattern.code.itemsize <= (pattern.numel + 7) // 8
        form: list[object] = [
            "sparse",
            "indices" if as_indices else "bitmask",
            pattern.nnz,
            key if cache_mask else None,
        ]
        return form, [pattern.kept_indices() if as_indices else pattern.to_bitmask(), values]

    def evict_masks(self) -> list[str]:
        """Evict the least recently sent masks beyond `MASK_CACHE_BYTES`, and return their keys."""
        excess, keys = sum(self._cached.values()) - MASK_CACHE_BYTES, []
        while excess > 0 and len(self._cached) > 1:
            keys.append(next(iter(self._cached)))
            excess -= self._cached.pop(keys[-1])
        return keys
