"""Decoding descriptions and bytes into tensors. Nothing in them is trusted."""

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
from .encoder import SPARE_BYTES, as_words, cached_bytes
from .envelopes import require

DTYPE_NAMES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_HOST = torch.device("cpu")


class Incoming(NamedTuple):
    """A message, or one tensor of it, whose description has arrived and whose bytes have not.

    Attributes:
        parts: the buffers that the transport must fill.
        resolve_masks: call it once they are full, in the order of the messages, since it updates the cached
            masks. It returns a function that builds the result, at any later time.
    """

    parts: list[torch.Tensor]
    resolve_masks: Callable[[], Callable[[], trees.Message]]


class _Layout(NamedTuple):
    """A tensor's checked description, with the device that it will have on this rank."""

    dtype: torch.dtype
    shape: list[int]
    stride: list[int]
    numel: int
    device: torch.device


class _MaskCache:
    """The masks that one peer will refer to again, by their keys.

    Only those that were used last are held as patterns, and the others as functions that make one. If all
    were patterns, two ranks that echo a mask would each keep it for as long as the other does.
    """

    def __init__(self) -> None:
        self.recipes: dict[str, Callable[[], Pattern]] = {}
        self._recent: dict[str, Pattern] = {}
        self._recent_bytes = 0

    def get(self, key: str | None) -> Pattern:
        """Return the pattern under a key. Raise ValueError if there is none."""
        require(key in self.recipes, "it refers to a mask that was never sent")
        return self._recent[key] if key in self._recent else self.recipes[str(key)]()

    def put(self, key: str, pattern: Pattern) -> None:
        """Keep the pattern under a key, as the one that was used last."""
        self.forget(key)
        while self._recent_bytes > SPARE_BYTES:
            self._release(next(iter(self._recent)))
        self.recipes[key], self._recent[key] = pattern.recipe(), pattern
        self._recent_bytes += cached_bytes(pattern)

    def forget(self, key: str) -> None:
        self.recipes.pop(key, None)
        self._release(key)

    def _release(self, key: str) -> None:
        if key in self._recent:
            self._recent_bytes -= cached_bytes(self._recent.pop(key))


class Decoder:
    """Decodes the messages of one peer, and caches the masks that the peer will refer to again.

    Attributes:
        device: where tensors go that were sent from an accelerator.
        direct: whether the transport writes them there itself.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.direct = device, False
        self._masks = _MaskCache()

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
                self._masks.forget(key)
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
        layout = _Layout(DTYPE_NAMES[dtype], shape, stride, numel, self.device if on_device else _HOST)
        match form:
            case ["raw"]:
                return self._raw(layout)
            case ["nonzeros", int(nnz)] if numel > 0 and 0 <= nnz <= 2 * numel:
                return self._nonzeros(layout, nnz)
            case ["sparse", str(mask), int(nnz), None | str() as key] if 0 <= nnz <= numel:
                return self._sparse(layout, mask, nnz, key)
        raise ValueError("a tensor's form is invalid")

    def _receive_buffer(self, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Allocate a part's buffer. A size that does not fit in memory counts as a malformed message."""
        try:
            return staging.receive_buffer(length, dtype, device, direct=self.direct)
        except RuntimeError:
            raise ValueError(f"it declares {length * dtype.itemsize:,} bytes, which do not fit") from None

    def _raw(self, layout: _Layout) -> Incoming:
        """Expect a dense tensor that travels as it is."""
        flat = self._receive_buffer(layout.numel, layout.dtype, layout.device)
        if layout.device == _HOST:  # Then nothing is left to do once the bytes have come.
            tensor = _shaped(flat, layout)
            return Incoming([flat], lambda: lambda: tensor)
        return Incoming([flat], lambda: lambda: _shaped(staging.to_device(flat, layout.device), layout))

    def _nonzeros(self, layout: _Layout, nnz: int) -> Incoming:
        """Expect a dense tensor that travels as a bitmask and its nonzeros."""
        word = as_words(torch.empty(1, dtype=layout.dtype, device="cpu"))
        bitmask = self._receive_buffer(bitmask_bytes(layout.numel * len(word)), torch.uint8, layout.device)
        values = self._receive_buffer(nnz, word.dtype, layout.device)

        def build(bitmask: torch.Tensor) -> torch.Tensor:
            flat = torch.empty(layout.numel, dtype=layout.dtype, device=layout.device)
            nonzeros.expand(bitmask, staging.to_device(values, layout.device), as_words(flat))
            return _shaped(flat, layout)

        return Incoming([bitmask, values], lambda: partial(build, _mask_on_host(bitmask)))

    def _sparse(self, layout: _Layout, mask: str, nnz: int, key: str | None) -> Incoming:
        """Expect a SparseTensor. `mask` says how its mask travels, and `key` is its name in the cache."""
        numel = layout.numel
        forms = {"indices": (nnz, index_dtype(numel)), "bitmask": ((numel + 7) // 8, torch.uint8)}
        valid = mask in ("full", "known", *forms) and (mask == "full") == (nnz == numel)
        require(valid and layout.dtype in DTYPES, "a SparseTensor's form is invalid")
        masks = [self._receive_buffer(*forms[mask], layout.device)] if mask in forms else []
        values = self._receive_buffer(nnz + (nnz < numel), layout.dtype, layout.device)

        def resolve_masks() -> Callable[[], torch.Tensor]:
            if mask == "full":
                pattern = Pattern.all_kept(numel, layout.device)
            elif mask == "known":
                pattern = self._masks.get(key)
                require((pattern.numel, pattern.nnz) == (numel, nnz), "a mask does not fit its values")
            elif mask == "indices":
                pattern = Pattern.from_untrusted(_mask_on_host(masks[0]), numel)
            else:
                pattern = Pattern.from_bitmask(_mask_on_host(masks[0]), numel, nnz)
            if pattern.device != layout.device:
                with staging.side_stream(layout.device, purpose="receive"):
                    pattern = pattern.to(layout.device)
            if key is not None:
                self._masks.put(key, pattern)
            return partial(build, pattern)

        def build(pattern: Pattern) -> torch.Tensor:
            if pattern.device.type == "cuda" and not pattern.full:
                # The receiving stream made them, and must not reuse them while the caller's reads them.
                for table in (pattern.code, pattern.block_starts):
                    staging.to_device(table, layout.device)
            return raw.assemble(
                pattern, staging.to_device(values, layout.device), layout.shape, layout.stride
            )

        return Incoming([*masks, values], resolve_masks)


def _mask_on_host(mask: torch.Tensor) -> torch.Tensor:
    """Return a mask that has arrived in host memory, where it is checked."""
    with staging.side_stream(mask.device, purpose="receive"):
        return staging.to_host(mask)


def _shaped(flat: torch.Tensor, layout: _Layout) -> torch.Tensor:
    """Give the values their shape. The result is detached, so that autograd does not take it for a view."""
    return flat.as_strided(layout.shape, layout.stride).detach()
