"""Validating a received description, allocating its buffers, and building tensors from them.

`envelopes.py` and `encoder.py` define the format. Nothing that a peer sends is trusted.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ...backends.positions import bitmask_bytes, index_dtype
from ...base import staging
from ...tensor import raw
from ...tensor.checks import DTYPES
from ...tensor.geometry import order_of
from ...tensor.pattern import Pattern
from . import nonzeros, trees
from .encoder import as_words
from .envelopes import require

DTYPE_NAMES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_HOST = torch.device("cpu")


class Incoming(NamedTuple):
    """A message, or one of its tensors, whose description has arrived but whose parts have not.

    Attributes:
        parts: the buffers that the transport must fill.
        resolve_masks: must be called when the buffers are full, and in the order of the messages, because it
            updates the mask cache. It returns a function that builds the result, which may be called at any
            later time.
    """

    parts: list[torch.Tensor]
    resolve_masks: Callable[[], Callable[[], trees.Message]]


class _TensorSpec(NamedTuple):
    """A tensor's validated description, with the device that it will have on this rank."""

    dtype: torch.dtype
    shape: list[int]
    stride: list[int]
    numel: int
    device: torch.device


class Decoder:
    """Decodes the messages of one peer, and caches the masks that the peer will refer to again.

    Attributes:
        device: the destination of tensors that were sent from an accelerator.
        direct: whether the transport writes to that device directly, rather than to host memory.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.direct = device, False
        # The sender bounds this cache, by listing the keys to evict.
        self._masks: dict[str | None, Pattern] = {}

    def expect(self, description: object) -> Incoming:
        """Check a message's description, and allocate its buffers. Raise ValueError if it is invalid."""
        match description:
            case [tree, list(tensors), list(evicted)] if all(isinstance(key, str) for key in evicted):
                pass
            case _:
                raise ValueError("its description is invalid")
        trees.unflatten(tree, range(len(tensors)))
        expected = [self._tensor(tensor) for tensor in tensors]

        def resolve_masks() -> Callable[[], trees.Message]:
            builders = [incoming.resolve_masks() for incoming in expected]
            for key in evicted:
                self._masks.pop(key, None)
            return lambda: trees.unflatten(tree, [build() for build in builders])

        return Incoming([part for incoming in expected for part in incoming.parts], resolve_masks)

    def _tensor(self, description: object) -> Incoming:
        """Check one tensor's description, and allocate the buffers that its form needs."""
        match description:
            case [str(dtype), list(shape), list(stride), bool(on_device), form] if dtype in DTYPE_NAMES:
                pass
            case _:
                raise ValueError("a tensor's description is invalid")
        counts = all(type(n) is int and 0 <= n < 2**62 for n in (*shape, *stride))
        require(counts and len(shape) == len(stride) <= 64, "a tensor's shape is invalid")
        numel = math.prod(shape)
        require(math.prod(n or 1 for n in shape) < 2**56, "a tensor is too large")
        require(order_of(shape, stride, numel) is not None, "a tensor's strides do not fit its shape")
        spec = _TensorSpec(DTYPE_NAMES[dtype], shape, stride, numel, self.device if on_device else _HOST)
        match form:
            case ["raw"]:
                return self._raw(spec)
            case ["nonzeros", int(nnz)] if numel > 0 and 0 <= nnz <= 2 * numel:
                return self._nonzeros(spec, nnz)
            case ["sparse", str(mask), int(nnz), None | str() as key] if 0 <= nnz <= numel:
                return self._sparse(spec, mask, nnz, key)
        raise ValueError("a tensor's form is invalid")

    def _receive_buffer(self, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Allocate a part's buffer. A size that does not fit in memory counts as a malformed message."""
        try:
            return staging.receive_buffer(length, dtype, device, direct=self.direct)
        except RuntimeError:
            raise ValueError(f"it declares {length * dtype.itemsize:,} bytes, which do not fit") from None

    def _raw(self, spec: _TensorSpec) -> Incoming:
        """Expect a dense tensor that is sent uncompressed."""
        flat = self._receive_buffer(spec.numel, spec.dtype, spec.device)
        return Incoming([flat], lambda: lambda: _shaped(staging.to_device(flat, spec.device), spec))

    def _nonzeros(self, spec: _TensorSpec, nnz: int) -> Incoming:
        """Expect a dense tensor that is sent as a bitmask and its nonzeros."""
        word = as_words(torch.empty(1, dtype=spec.dtype, device="cpu"))
        bitmask = self._receive_buffer(bitmask_bytes(spec.numel * len(word)), torch.uint8, spec.device)
        values = self._receive_buffer(nnz, word.dtype, spec.device)

        def build(bitmask: torch.Tensor) -> torch.Tensor:
            flat = torch.empty(spec.numel, dtype=spec.dtype, device=spec.device)
            nonzeros.expand(bitmask, staging.to_device(values, spec.device), as_words(flat))
            return _shaped(flat, spec)

        return Incoming([bitmask, values], lambda: partial(build, _mask_on_host(bitmask)))

    def _sparse(self, spec: _TensorSpec, mask: str, nnz: int, key: str | None) -> Incoming:
        """Expect a SparseTensor. `mask` says how its mask is sent, and `key` names it in the cache."""
        numel = spec.numel
        forms = {"indices": (nnz, index_dtype(numel)), "bitmask": ((numel + 7) // 8, torch.uint8)}
        valid = mask in ("full", "known", *forms) and (mask == "full") == (nnz == numel)
        require(valid and spec.dtype in DTYPES, "a SparseTensor's form is invalid")
        masks = [self._receive_buffer(*forms[mask], spec.device)] if mask in forms else []
        values = self._receive_buffer(nnz + (nnz < numel), spec.dtype, spec.device)

        def resolve_masks() -> Callable[[], torch.Tensor]:
            if mask == "full":
                pattern = Pattern.all_kept(numel, spec.device)
            elif mask == "known":
                require(key in self._masks, "it refers to a mask that was never sent")
                pattern = self._masks[key]
                require((pattern.numel, pattern.nnz) == (numel, nnz), "a mask does not fit its values")
            elif mask == "indices":
                pattern = Pattern.from_untrusted(_mask_on_host(masks[0]), numel)
            else:
                pattern = Pattern.from_bitmask(_mask_on_host(masks[0]), numel, nnz)
            if pattern.device != spec.device:
                with staging.side_stream(spec.device, purpose="receive"):
                    pattern = pattern.to(spec.device)
            if key is not None:
                self._masks[key] = pattern
            return partial(build, pattern)

        def build(pattern: Pattern) -> torch.Tensor:
            if pattern.device.type == "cuda" and not pattern.full:
                # These tensors were allocated on the receiving stream. Record the caller's stream on them, so
                # that their memory is not reused while that stream still reads it.
                for table in (pattern.code, pattern.block_starts):
                    staging.to_device(table, spec.device)
            return raw.assemble(pattern, staging.to_device(values, spec.device), spec.shape, spec.stride)

        return Incoming([*masks, values], resolve_masks)


def _mask_on_host(mask: torch.Tensor) -> torch.Tensor:
    """Copy a received mask to host memory, where it can be validated."""
    with staging.side_stream(mask.device, purpose="receive"):
        return staging.to_host(mask)


def _shaped(flat: torch.Tensor, spec: _TensorSpec) -> torch.Tensor:
    """Reshape a flat buffer. The result is detached, so that autograd does not treat it as a view."""
    return flat.as_strided(spec.shape, spec.stride).detach()
