"""Which entries of a flat buffer are kept, and moving values between its packed and dense forms."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F

from ..backends import Backend, Positions, backend_for, torch_backend
from ..backends.allocation import allocate, temporary
from ..backends.positions import PIECE, bitmask_is_smaller, index_dtype
from ..compat.torch_private import in_backward, in_memory, is_fake, is_traced

_Function = TypeVar("_Function", bound=Callable[..., Any])

_by_content: "WeakValueDictionary[tuple[bytes, torch.device], Pattern]" = WeakValueDictionary()
_by_address: "WeakValueDictionary[tuple[Any, ...], Pattern]" = WeakValueDictionary()
_interning = threading.Lock()
_library = torch.library.Library("sparsetensor", "DEF")


class Pattern(Positions):
    """Immutable, and interned: equal patterns on one device are one object, so `is` compares them.

    It takes the smaller encoding, so equal masks have equal codes. Values that go with a pattern are its nnz
    kept entries and then the background, the value of every pruned position. A full pattern has no pruned
    position, so it stores no background and its code is empty.
    """

    def __init__(
        self, code: torch.Tensor, numel: int, nnz: int, *, is_bitmask: bool, full: bool, digest: bytes
    ) -> None:
        super().__init__(code, numel, nnz, is_bitmask=is_bitmask)
        self.full = full
        self.slots = nnz if full else nnz + 1
        self.device, self.device_type = code.device, code.device.type
        self.digest = digest
        # The same mask in other memory orders, so that a gradient or a moment finds it without a search.
        self.rearranged: dict[Any, Pattern] = {}

    @staticmethod
    def from_mask(mask: torch.Tensor) -> "Pattern":
        """From a flat bool tensor."""
        return _from_bitmask(_packed_bits(mask), len(mask)).to(mask.device)

    @staticmethod
    def from_indices(indices: torch.Tensor, numel: int) -> "Pattern":
        """From strictly ascending indices below `numel`, which the caller has checked and gives up."""
        if len(indices) == numel:
            return Pattern.all_kept(numel, indices.device)
        if bitmask_is_smaller(numel, len(indices)):
            return Pattern.from_mask(_marked(indices, numel))
        with torch.inference_mode(False):  # Training may share a pattern that inference made.
            indices = indices.to(index_dtype(numel), copy=indices.is_inference()).contiguous()
        digest = checksum(numel, [indices])
        return _intern(Pattern(indices, numel, len(indices), is_bitmask=False, full=False, digest=digest))

    @staticmethod
    def from_untrusted(indices: torch.Tensor, numel: int) -> "Pattern":
        """From a copy of a vector of integers, which is checked first."""
        indices = indices.detach().clone()
        in_range = len(indices) == 0 or (int(indices[0]) >= 0 and int(indices[-1]) < numel)
        if not (in_range and (indices[1:] > indices[:-1]).all()):
            raise ValueError("a SparseTensor's indices are out of range or order")
        return Pattern.from_indices(indices, numel)

    @staticmethod
    def from_bitmask(bitmask: torch.Tensor, numel: int, nnz: int | None = None) -> "Pattern":
        """From a copy of what `to_bitmask` gave, which is checked first."""
        fits = len(bitmask) == (numel + 7) // 8 and not (numel % 8 and int(bitmask[-1]) >> numel % 8)
        pattern = _from_bitmask(bitmask.cpu(), numel) if fits else None
        if pattern is None or nnz not in (None, pattern.nnz):
            raise ValueError("a SparseTensor's mask does not fit its values")
        return pattern.to(bitmask.device)

    @staticmethod
    def holding(code: torch.Tensor, numel: int, nnz: int) -> "Pattern":
        """The pattern whose `code` this is. Compiled code passes only tensors and integers around."""
        known = _by_address.get(_address(code, numel))
        if known is not None:
            return known
        if not bitmask_is_smaller(numel, nnz):
            return Pattern.from_untrusted(code, numel)
        return Pattern.from_bitmask(code.view(torch.uint8)[: (numel + 7) // 8], numel, nnz)

    @staticmethod
    def all_kept(numel: int, device: torch.device) -> "Pattern":
        nothing = torch.empty(0, dtype=index_dtype(numel), device=device)
        if is_fake(nothing):
            return Pattern.fake(nothing, numel, numel, full=True)
        return _intern(
            Pattern(nothing, numel, numel, is_bitmask=False, full=True, digest=checksum(numel, [], b"all"))
        )

    @staticmethod
    def fake(code: torch.Tensor, numel: int, nnz: int, *, full: bool = False) -> "Pattern":
        """Over a code that has no values, so that no kernel reads it. Not interned, and equal to no other."""
        return Pattern(code, numel, nnz, is_bitmask=False, full=full, digest=id(code).to_bytes(8))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pattern":
        return self

    def to(self, device: torch.device) -> "Pattern":
        if device == self.device:
            return self
        if is_fake(self.code):
            return Pattern.fake(self.code.to(device), self.numel, self.nnz, full=self.full)
        known = _by_content.get((self.digest, device))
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
            return self._maker()(self.code.to(device))

    def recipe(self) -> Callable[[], "Pattern"]:
        """Gives this pattern again, but does not keep it alive for those who hold a weak reference."""
        return partial(self._maker(), self.code)

    def _maker(self) -> Callable[[torch.Tensor], "Pattern"]:
        """Makes this pattern from its code, on any device."""
        make = partial(
            Pattern,
            numel=self.numel,
            nnz=self.nnz,
            is_bitmask=self.is_bitmask,
            full=self.full,
            digest=self.digest,
        )
        return lambda code: _intern(make(code))

    def narrowed(self, keep: torch.Tensor) -> "Pattern":
        """The pattern of those kept entries that a bool for each slot chooses."""
        if self.full:
            return Pattern.from_mask(keep)
        if self.is_bitmask:
            return Pattern.from_mask(self.scatter(F.pad(keep, (0, 1))))
        return Pattern.from_indices(self.code[keep], self.numel)

    def kept_indices(self) -> torch.Tensor:
        """The positions, as a new tensor."""
        if self.full:
            return torch.arange(self.numel, dtype=self.code.dtype, device=self.device)
        return _kept_indices(self, self.code)

    def index_pieces(self) -> Iterator[torch.Tensor]:
        """The positions of a pattern that is not full, a piece at a time. Do not write to them."""
        if self.is_bitmask:
            return _index_pieces(self.bitmask, self.code.dtype)
        return iter([self.code])

    def digest_of_indices(self) -> bytes:
        """The checksum that stored formats hold: that of the positions as indices, under either encoding."""
        if not self.is_bitmask or self.code.is_meta:
            return self.digest
        return self.table("digest of indices", lambda: checksum(self.numel, self.index_pieces()))

    def first_pruned(self) -> int:
        """The lowest position that is not kept. Waits for the device."""
        if not self.is_bitmask:  # Kept positions count up from 0 until then.
            return int((self.code == torch.arange(self.nnz, device=self.device)).sum())
        place = int((self.bitmask != 255).view(torch.uint8).argmax())
        marks = int(self.bitmask[place])
        return 8 * place + (~marks & (marks + 1)).bit_length() - 1

    def mask(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        kept = torch.ones(self.slots, dtype=torch.bool, device=self.device)
        kept[self.nnz :].zero_()
        return self.scatter(kept, start, stop)

    def to_bitmask(self) -> torch.Tensor:
        """The mask as new bytes on the host, lowest bit first."""
        if self.is_bitmask:
            return self.bitmask[: (self.numel + 7) // 8].to("cpu", copy=True)
        return _packed_bits(self.mask())

    def scatter(
        self, values: torch.Tensor, start: int = 0, stop: int | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A new tensor with entries `start` to `stop` of the dense buffer, in this dtype or the values'."""
        stop, dtype = self.numel if stop is None else stop, dtype or values.dtype
        if self.full:
            return values[start:stop].to(dtype, copy=True)
        return _scatter(self, values, start, stop, dtype, in_backward())

    def temporary_copy(self, values: torch.Tensor, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        """`scatter` inside an `opaque` op, for a copy that the caller frees at once."""
        return _scattered(self, values, start, stop, dtype, temporary)

    def gather(self, dense: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """New values, with a zero background, from a flat dense buffer: in this dtype, or the buffer's."""
        dtype = dtype or dense.dtype
        return dense.to(dtype, copy=True) if self.full else _gather(self, dense, dtype)

    def check(self, tensor: torch.Tensor, length: int) -> None:
        """Kernels check nothing, so this stands before each."""
        if tensor.shape != (length,) or tensor.device != self.device:
            raise RuntimeError(
                f"expected {length} values on {self.device}, got {tuple(tensor.shape)} on {tensor.device}"
            )


def opaque(signature: str, fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Decorates a function of a pattern and plain tensors, which launches kernels.

    Called eagerly it runs as it is. A tracer sees one op, `sparsetensor::<name>(code, numel, nnz, ...)`, with
    the rest of this signature. `fake(nnz, ...)` gives empty tensors like its results.
    """

    def decorate(function: _Function) -> _Function:
        def real(code: torch.Tensor, numel: int, nnz: int, *args: Any) -> Any:
            return function(Pattern.holding(code, numel, nnz), *args)

        name = _library.define(
            f"{function.__name__.lstrip('_')}(Tensor code, SymInt numel, SymInt nnz, {signature[1:]}"
        )
        _library.impl(name, real, "CompositeExplicitAutograd")
        op = getattr(torch.ops.sparsetensor, name).default
        torch.library.register_fake(op, lambda code, numel, *args: fake(*args), lib=_library)

        @wraps(function)
        def call(pattern: Pattern, tensor: torch.Tensor, *args: Any) -> Any:
            if is_traced(tensor):
                return op(pattern.code, pattern.numel, pattern.nnz, tensor, *args)
            return function(pattern, tensor, *args)

        return cast(_Function, call)

    return decorate


def _backend(tensor: torch.Tensor) -> Backend:
    return torch_backend if tensor.is_complex() else backend_for(tensor.device)


# `again` keeps a compiler from merging backward's scatter with forward's, and so saving the dense weight.
@opaque(
    "(Tensor values, SymInt start, SymInt stop, ScalarType dtype, bool again) -> Tensor",
    lambda nnz, values, start, stop, dtype, again: values.new_empty(stop - start, dtype=dtype),
)
def _scatter(
    pattern: Pattern, values: torch.Tensor, start: int, stop: int, dtype: torch.dtype, again: bool
) -> torch.Tensor:
    return _scattered(pattern, values, start, stop, dtype, allocate)


def _scattered(
    pattern: Pattern,
    values: torch.Tensor,
    start: int,
    stop: int,
    dtype: torch.dtype,
    empty: Callable[[int, torch.dtype, torch.device], torch.Tensor],
) -> torch.Tensor:
    pattern.check(values, pattern.slots)
    if not 0 <= start <= stop <= pattern.numel:
        raise IndexError(f"entries {start} to {stop} lie outside a buffer of {pattern.numel}")
    out = empty(stop - start, dtype, pattern.device)
    if stop > start:
        _backend(out).scatter(in_memory(values), pattern, out, start)
    return out


@opaque(
    "(Tensor dense, ScalarType dtype) -> Tensor",
    lambda nnz, dense, dtype: dense.new_empty(nnz + 1, dtype=dtype),
)
def _gather(pattern: Pattern, dense: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    pattern.check(dense, pattern.numel)
    values = dense.new_empty(pattern.slots, dtype=dtype)
    if not dense.is_meta:
        _backend(dense).gather(in_memory(dense), pattern, values)
    return values


@opaque("(Tensor like) -> Tensor", lambda nnz, like: like.new_empty(nnz))
def _kept_indices(pattern: Pattern, like: torch.Tensor) -> torch.Tensor:
    if like.is_meta:
        return like.new_empty(pattern.nnz)
    return _joined(pattern.index_pieces(), like.new_empty(pattern.nnz))


def checksum(numel: int, pieces: Iterable[torch.Tensor], kind: bytes = b"") -> bytes:
    """The SHA-256 of a buffer's size, a word for the kind of its mask, and that mask's bytes."""
    digest = hashlib.sha256(numel.to_bytes(8, "little") + kind)
    for piece in pieces:
        digest.update(piece.cpu().numpy().data)
    return digest.digest()


def _marked(indices: torch.Tensor, numel: int) -> torch.Tensor:
    mask = indices.new_zeros(numel, dtype=torch.bool)
    for piece in indices.split(PIECE):  # Indexing widens them to int64.
        mask[piece] = True
    return mask


def _packed_bits(mask: torch.Tensor) -> torch.Tensor:
    pieces = (
        np.packbits(piece.to("cpu", copy=True).numpy(), bitorder="little") for piece in mask.split(PIECE)
    )
    return _joined(
        map(torch.from_numpy, pieces), mask.new_empty((len(mask) + 7) // 8, dtype=torch.uint8, device="cpu")
    )


def _index_pieces(bitmask: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    for number, piece in enumerate(bitmask.split(PIECE // 8)):
        flags = np.unpackbits(piece.to("cpu", copy=True).numpy(), bitorder="little").view(bool)
        yield torch.from_numpy(np.flatnonzero(flags)).to(dtype).add_(number * PIECE)


def _joined(pieces: Iterable[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """Unlike `torch.cat`, this holds only one piece at a time."""
    filled = 0
    for piece in pieces:
        out[filled : filled + len(piece)] = piece
        filled += len(piece)
    return out


def _from_bitmask(bitmask: torch.Tensor, numel: int) -> Pattern:
    """The pattern on the host, from bytes there that have no bit set past the end."""
    with torch.inference_mode(False):
        positions = Positions.of_bitmask(bitmask, numel)
    code, nnz = positions.code, positions.nnz
    if nnz == numel:
        return Pattern.all_kept(numel, code.device)
    if not bitmask_is_smaller(numel, nnz):
        return Pattern.from_indices(_joined(_index_pieces(bitmask, code.dtype), code.new_empty(nnz)), numel)
    digest = checksum(numel, [positions.bitmask], b"bitmask")
    return _intern(Pattern(code, numel, nnz, is_bitmask=True, full=False, digest=digest))


def _address(code: torch.Tensor, numel: int) -> tuple[Any, ...]:
    return code.data_ptr(), code.device, len(code), numel


def _intern(new: Pattern) -> Pattern:
    with _interning:
        pattern = _by_content.setdefault((new.digest, new.device), new)
        if not pattern.full:
            _by_address[_address(pattern.code, pattern.numel)] = pattern
    if pattern is new and new.device.type == "cuda" and not new.full:
        # Finished now, so that a step never builds it and any stream may read it.
        _ = new.block_starts
        torch.cuda.current_stream(new.device).synchronize()
    return pattern
