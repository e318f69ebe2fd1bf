"""Which entries of a flat buffer are kept, and moving values between its packed and dense forms."""

import hashlib
import threading
import weakref
from typing import Any

import numpy as np
import torch

from ..backends import Backend, Positions, backend_for, torch_backend
from ..backends.interface import BLOCK, index_dtype
from ..torch_private import in_memory, is_traced

# From here up, glibc maps fresh pages for every allocation. NumPy asks for huge ones, which took a
# 64 MB scatter from 30 ms to 4.4 ms.
_HUGE_BYTES = 32 * 2**20

_interned: "weakref.WeakValueDictionary[tuple[bytes, torch.device], Pattern]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


class Pattern(Positions):
    """Immutable, and interned: equal patterns on one device are one object, so `is` compares them.

    Values that go with a pattern are its nnz kept entries and then the background, the value of every
    pruned position. A full pattern has no pruned position, so it stores no background and no indices.
    """

    def __init__(self, indices: torch.Tensor, numel: int, full: bool, digest: bytes) -> None:
        super().__init__(indices, numel)
        self.full = full
        self.nnz = numel if full else self.nnz
        self.slots = self.nnz if full else self.nnz + 1
        self.device = indices.device
        self.digest = digest
        # The same mask in other memory orders, so that a gradient or a moment finds it without a search.
        self.rearranged: dict[Any, Pattern] = {}

    @staticmethod
    def from_mask(mask: torch.Tensor) -> "Pattern":
        """From a flat bool tensor."""
        return Pattern.from_indices(mask.nonzero().view(-1), mask.numel())

    @staticmethod
    def from_indices(indices: torch.Tensor, numel: int) -> "Pattern":
        """From strictly ascending indices below `numel`, which the caller has checked and gives up."""
        if len(indices) == numel:
            return Pattern.all_kept(numel, indices.device)
        with torch.inference_mode(False):  # Training may share a pattern that inference made.
            indices = indices.to(index_dtype(numel), copy=indices.is_inference()).contiguous()
        return _intern(Pattern(indices, numel, False, _digest(numel, indices.cpu().numpy().data)))

    @staticmethod
    def all_kept(numel: int, device: torch.device) -> "Pattern":
        nothing = torch.empty(0, dtype=index_dtype(numel), device=device)
        return _intern(Pattern(nothing, numel, True, _digest(numel, b"all")))

    def to(self, device: torch.device) -> "Pattern":
        if device == self.device:
            return self
        known = _interned.get((self.digest, device))
        if known is not None:
            return known
        if self.full:
            return Pattern.all_kept(self.numel, device)
        if self.device.type == "meta":
            raise RuntimeError(
                "a SparseTensor on the meta device has lost its mask: build the model on a real device, "
                "then call sparsify"
            )
        with torch.inference_mode(False):
            return _intern(Pattern(self.indices.to(device), self.numel, False, self.digest))

    def kept_indices(self) -> torch.Tensor:
        """A copy, since kernels rely on the original."""
        if self.full:
            return torch.arange(self.numel, dtype=self.indices.dtype, device=self.device)
        return self.indices.clone()

    def mask(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        kept = torch.ones(self.slots, dtype=torch.bool, device=self.device)
        kept[self.nnz :].zero_()
        return self.scatter(kept, start, stop)

    def scatter(self, values: torch.Tensor, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """A new tensor with entries `start` to `stop` of the dense buffer."""
        stop = self.numel if stop is None else stop
        self._check(values, self.slots)
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"entries {start} to {stop} lie outside a buffer of {self.numel}")
        if self.full:
            return values[start:stop].clone()
        out = _allocate(values, stop - start)
        if stop > start:
            self._backend(out).scatter(in_memory(values), self, out, start)
        return out

    def gather(self, dense: torch.Tensor) -> torch.Tensor:
        """New values, with a zero background, from a flat dense buffer."""
        self._check(dense, self.numel)
        if self.full:
            return dense.clone()
        values = dense.new_empty(self.slots)
        self._backend(values).gather(in_memory(dense), self, values)
        return values

    def _check(self, tensor: torch.Tensor, length: int) -> None:
        if tensor.shape != (length,) or tensor.device != self.device:
            raise RuntimeError(
                f"expected {length} values on {self.device}, got {tuple(tensor.shape)} on {tensor.device}"
            )

    def _backend(self, out: torch.Tensor) -> Backend:
        if is_traced(out) or out.is_complex():
            return torch_backend
        return backend_for(self.device)


def _allocate(like: torch.Tensor, numel: int) -> torch.Tensor:
    nbytes = numel * like.element_size()
    if like.is_cpu and not is_traced(like) and nbytes >= _HUGE_BYTES:
        memory = np.empty(nbytes + 64, np.uint8)
        aligned = -memory.ctypes.data % 64
        return torch.from_numpy(memory[aligned : aligned + nbytes]).view(like.dtype)
    return like.new_empty(numel)


def _digest(numel: int, content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(numel.to_bytes(8, "little"))
    digest.update(content)
    return digest.digest()


def _intern(new: Pattern) -> Pattern:
    with _interning:
        pattern = _interned.setdefault((new.digest, new.device), new)
    if pattern is new and new.device.type == "cuda" and not new.full:
        # Finished now, so that a step never builds it and any stream may read it.
        new.starts(BLOCK)
        torch.cuda.current_stream(new.device).synchronize()
    return pattern
