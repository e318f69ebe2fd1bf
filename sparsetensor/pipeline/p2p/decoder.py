"""One peer's descriptions and bytes into tensors. Nothing in them is trusted."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...backends.positions import bitmask_bytes, index_dtype
from ...base import staging
from ...tensor.geometry import order_of
from ...tensor.pattern import Pattern
from ...tensor.storage import DTYPES, PackedStorage
from ...tensor.subclass import wrap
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
    """Fill `parts`, then call `settle`, message by message. What it returns builds the result."""

    parts: list[torch.Tensor]
    settle: Callable[[], Callable[[], Any]]


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    stride: list[int]
    numel: int
    device: torch.device


class Decoder:
    def __init__(self, device: torch.device, receives_cuda: bool) -> None:
        self._device, self._receives_cuda = device, receives_cuda
        # Recipes, or two ranks that echo a mask would each keep it for as long as the other does.
        self._patterns: dict[str, Callable[[], Pattern]] = {}

    def expect(self, description: Any) -> Incoming:
        match description:
            case [tree, list(tensors), list(forgotten)] if all(isinstance(key, str) for key in forgotten):
                pass
            case _:
                raise ValueError("its description is invalid")
        trees.unflatten(tree, range(len(tensors)))
        each = [self._tensor(tensor) for tensor in tensors]

        def settle() -> Callable[[], Any]:
            builders = [incoming.settle() for incoming in each]
            for key in forgotten:
                self._patterns.pop(key, None)
            return lambda: trees.unflatten(tree, [build() for build in builders])

        return Incoming([part for incoming in each for part in incoming.parts], settle)

    def _tensor(self, description: Any) -> Incoming:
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
        layout = _Layout(DTYPE_NAMES[dtype], shape, stride, numel, self._device if on_device else _HOST)
        match form:
            case ["raw"]:
                return self._raw(layout)
            case ["nonzeros", int(nnz)] if numel > 0 and 0 <= nnz <= 2 * numel:
                return self._nonzeros(layout, nnz)
            case ["sparse", str(mask), int(nnz), None | str() as key] if 0 <= nnz <= numel:
                return self._sparse(layout, mask, nnz, key)
        raise ValueError("a tensor's form is invalid")

    def _receive_buffer(self, length: int, dtype: torch.dtype, device: torch.device = _HOST) -> torch.Tensor:
        try:
            return staging.receive_buffer(length, dtype, device, cuda_aware=self._receives_cuda)
        except RuntimeError:
            raise ValueError(f"it declares {length * dtype.itemsize:,} bytes, which do not fit") from None

    def _raw(self, layout: _Layout) -> Incoming:
        flat = self._receive_buffer(layout.numel, layout.dtype, layout.device)
        return Incoming([flat], lambda: lambda: _shaped(staging.to_device(flat, layout.device), layout))

    def _nonzeros(self, layout: _Layout, nnz: int) -> Incoming:
        one = as_words(torch.empty(1, dtype=layout.dtype, device="cpu"))
        bitmask = self._receive_buffer(bitmask_bytes(layout.numel * len(one)), torch.uint8)
        values = self._receive_buffer(nnz, one.dtype, layout.device)

        def build() -> torch.Tensor:
            flat = torch.empty(layout.numel, dtype=layout.dtype, device=layout.device)
            nonzeros.expand(bitmask, staging.to_device(values, layout.device), as_words(flat))
            return _shaped(flat, layout)

        return Incoming([bitmask, values], lambda: build)

    def _sparse(self, layout: _Layout, mask: str, nnz: int, key: str | None) -> Incoming:
        numel = layout.numel
        forms = {"indices": (nnz, index_dtype(numel)), "bitmask": ((numel + 7) // 8, torch.uint8)}
        valid = mask in ("full", "known", *forms) and (mask == "full") == (nnz == numel)
        require(valid and layout.dtype in DTYPES, "a SparseTensor's form is invalid")
        masks = [self._receive_buffer(*forms[mask])] if mask in forms else []
        values = self._receive_buffer(nnz + (nnz < numel), layout.dtype, layout.device)

        def settle() -> Callable[[], torch.Tensor]:
            if mask == "full":
                pattern = Pattern.all_kept(numel, _HOST)
            elif mask == "known":
                require(key in self._patterns, "it refers to a mask that was never sent")
                pattern = self._patterns[str(key)]()
                require((pattern.numel, pattern.nnz) == (numel, nnz), "a mask does not fit its values")
            elif mask == "indices":
                pattern = Pattern.from_untrusted(masks[0], numel)
            else:
                pattern = Pattern.from_bitmask(masks[0], numel, nnz)
            with staging.side_stream(layout.device):
                pattern = pattern.to(layout.device)
            if key is not None:
                self._patterns[key] = pattern.recipe()
            return lambda: wrap(
                PackedStorage(pattern, staging.to_device(values, layout.device)), layout.shape, layout.stride
            )

        return Incoming([*masks, values], settle)


def _shaped(flat: torch.Tensor, layout: _Layout) -> torch.Tensor:
    """Detached, so that autograd does not take it for a view."""
    return flat.as_strided(layout.shape, layout.stride).detach()
