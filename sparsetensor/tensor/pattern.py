"""`Pattern`, the stored form of a mask, and the conversions between packed values and a dense buffer.

A pattern's `code` is one vector of integers, in whichever of two encodings is smaller (see
`backends/positions.py`):

- A bitmask, with running counts of the set bits, costs 0.126 bytes per entry. It is used when more than about
  3.2% of the entries are kept.
- Ascending indices cost 4 bytes per kept entry, or 8 bytes in a buffer of 2^31 entries or more.

Every backend supports both encodings, so a pattern never stores a second form of its mask.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F

from ..backends import Backend, Positions, backend_for, torch_backend
from ..backends.allocation import with_huge_pages
from ..backends.positions import bitmask_is_smaller, index_dtype
from ..compat.dispatcher_private import register_deferred
from ..compat.torch_private import in_backward, is_fake, materialized, needs_dispatcher
from .encodings import bitmask_from_mask, checksum, indices_from_bitmask, join_pieces, mask_from_indices

_Function = TypeVar("_Function", bound=Callable[..., Any])

_by_content: "WeakValueDictionary[tuple[bytes, torch.device], Pattern]" = WeakValueDictionary()
_by_address: "WeakValueDictionary[Hashable, Pattern]" = WeakValueDictionary()
_interning = threading.Lock()
_library = torch.library.Library("sparsetensor", "DEF")


class Pattern(Positions):
    """A mask over a flat buffer, which a weight shares with its gradient and its optimizer state.

    Patterns are immutable, and interned by a SHA-256 of their content. Equal masks on a device are therefore
    one object, and `is` compares them, even after loading or a move between devices. The encoding is always
    the smaller one, so equal masks also have equal codes.

    The values that go with a pattern are its `nnz` kept entries, followed by the background, which is the
    value of every pruned position.

    Attributes:
        full: whether nothing is pruned. There is then no background, and the code is empty.
        slots: the length of the values: `nnz + 1`, or `nnz` if the pattern is full.
        digest: a checksum of the mask, which is the same on every device.
        rearranged: a cache of derived patterns, such as the same mask in other memory orders. It saves
            computing them again for each gradient.
    """

    def __init__(
        self, code: torch.Tensor, numel: int, nnz: int, *, is_bitmask: bool, full: bool, digest: bytes
    ) -> None:
        super().__init__(code, numel, nnz, is_bitmask=is_bitmask)
        register_deferred()  # No SparseTensor can exist before the first pattern.
        self.full = full
        self.slots = nnz if full else nnz + 1
        self.device = code.device
        self.device_type = code.device.type
        self.digest = digest
        self.rearranged: dict[Hashable, Pattern] = {}

    @staticmethod
    def from_mask(mask: torch.Tensor) -> "Pattern":
        """Return the pattern of a flat bool tensor."""
        return _from_bitmask(bitmask_from_mask(mask), len(mask)).to(mask.device)

    @staticmethod
    def from_indices(indices: torch.Tensor, numel: int) -> "Pattern":
        """Return the pattern of strictly ascending indices, which the caller has validated.

        The pattern may keep the tensor, so the caller must not modify it afterwards.
        """
        if len(indices) == numel:
            return Pattern.all_kept(numel, indices.device)
        if bitmask_is_smaller(numel, len(indices)):
            return Pattern.from_mask(mask_from_indices(indices, numel))
        with torch.inference_mode(mode=False):  # A pattern made during inference may be used in training.
            indices = indices.to(index_dtype(numel), copy=indices.is_inference()).contiguous()
        digest = checksum(numel, [indices])
        return _intern(Pattern(indices, numel, len(indices), is_bitmask=False, full=False, digest=digest))

    @staticmethod
    def from_untrusted(indices: torch.Tensor, numel: int) -> "Pattern":
        """Return the pattern of indices that may be invalid. They are copied first, and then validated."""
        indices = indices.detach().clone()
        in_range = len(indices) == 0 or (int(indices[0]) >= 0 and int(indices[-1]) < numel)
        if not (in_range and (indices[1:] > indices[:-1]).all()):
            raise ValueError("a SparseTensor's indices are out of range or order")
        return Pattern.from_indices(indices, numel)

    @staticmethod
    def from_bitmask(bitmask: torch.Tensor, numel: int, nnz: int | None = None) -> "Pattern":
        """Return the pattern of a bitmask in the format of `to_bitmask`. It is validated and copied."""
        fits = len(bitmask) == (numel + 7) // 8 and not (numel % 8 and int(bitmask[-1]) >> numel % 8)
        pattern = _from_bitmask(bitmask.cpu(), numel) if fits else None
        if pattern is None or nnz not in (None, pattern.nnz):
            raise ValueError("a SparseTensor's mask does not fit its values")
        return pattern.to(bitmask.device)

    @staticmethod
    def from_code(code: torch.Tensor, numel: int, nnz: int) -> "Pattern":
        """Return the pattern that has this `code` tensor, which compiled graphs pass in place of a Pattern.

        A live pattern is found by the tensor's address. Any other tensor is validated and interned.
        """
        known = _by_address.get(_address(code, numel))
        if known is not None:
            return known
        if not bitmask_is_smaller(numel, nnz):
            return Pattern.from_untrusted(code, numel)
        return Pattern.from_bitmask(code.view(torch.uint8)[: (numel + 7) // 8], numel, nnz)

    @staticmethod
    def all_kept(numel: int, device: torch.device) -> "Pattern":
        """Return the full pattern of this size."""
        nothing = torch.empty(0, dtype=index_dtype(numel), device=device)
        if is_fake(nothing):
            return Pattern.without_positions(nothing, numel, numel, full=True)
        return _intern(
            Pattern(nothing, numel, numel, is_bitmask=False, full=True, digest=checksum(numel, [], b"all"))
        )

    @staticmethod
    def without_positions(code: torch.Tensor, numel: int, nnz: int, *, full: bool = False) -> "Pattern":
        """Make a placeholder pattern from a fake, meta or empty code, which no kernel may read.

        The placeholder is not interned, and equals no other pattern.
        """
        return Pattern(code, numel, nnz, is_bitmask=False, full=full, digest=id(code).to_bytes(8))

    def __deepcopy__(self, memo: dict[int, object]) -> "Pattern":
        return self

    def to(self, device: torch.device) -> "Pattern":
        """Return the same mask on another device."""
        if device == self.device:
            return self
        if is_fake(self.code):
            return Pattern.without_positions(self.code.to(device), self.numel, self.nnz, full=self.full)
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
        with torch.inference_mode(mode=False):
            return self._constructor_from_code()(self.code.to(device))

    def _constructor_from_code(self) -> Callable[[torch.Tensor], "Pattern"]:
        """Return a function that makes this pattern from its code, on any device."""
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
        """Return a sparser pattern. `keep` has one bool for each kept entry: True if the entry stays."""
        if self.full:
            return Pattern.from_mask(keep)
        if self.is_bitmask:
            return Pattern.from_mask(self.scatter(F.pad(keep, (0, 1))))
        return Pattern.from_indices(self.code[keep], self.numel)

    def kept_indices(self) -> torch.Tensor:
        """Return the kept positions, ascending, as a new tensor."""
        if self.full:
            return torch.arange(self.numel, dtype=self.code.dtype, device=self.device)
        return _kept_indices(self, self.code)

    def index_pieces(self) -> Iterator[torch.Tensor]:
        """Yield the kept positions of a pattern that is not full, in pieces that must not be modified."""
        if self.is_bitmask:
            return indices_from_bitmask(self.bitmask, self.code.dtype)
        return iter([self.code])

    def digest_of_indices(self) -> bytes:
        """Return the checksum of the kept indices, whatever the encoding. Stored formats contain it."""
        if not self.is_bitmask or self.code.is_meta:
            return self.digest
        return self.table("digest of indices", lambda: checksum(self.numel, self.index_pieces()))

    def first_pruned(self) -> int:
        """Return the lowest pruned position. This synchronizes with the device."""
        if not self.is_bitmask:  # Before the first pruned position, the i-th kept position is i.
            return int((self.code == torch.arange(self.nnz, device=self.device)).sum())
        place = int((self.bitmask != 255).view(torch.uint8).argmax())
        marks = int(self.bitmask[place])
        return 8 * place + (~marks & (marks + 1)).bit_length() - 1

    def mask(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Return entries `start` to `stop` of the mask, as a new flat bool tensor."""
        kept = torch.ones(self.slots, dtype=torch.bool, device=self.device)
        kept[self.nnz :].zero_()
        return self.scatter(kept, start, stop)

    def to_bitmask(self) -> torch.Tensor:
        """Return the mask as new bytes on the host, lowest bit first."""
        if self.is_bitmask:
            return self.bitmask[: (self.numel + 7) // 8].to("cpu", copy=True)
        return bitmask_from_mask(self.mask())

    def scatter(
        self, values: torch.Tensor, start: int = 0, stop: int | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Unpack entries `start` to `stop` of the dense buffer into a new tensor, of `dtype` if given."""
        stop = self.numel if stop is None else stop
        dtype = dtype or values.dtype
        if self.full:
            return values[start:stop].to(dtype, copy=True)
        return _scatter(self, values, start, stop, dtype, in_backward())

    def gather(self, dense: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Pack a flat dense buffer into new values with a zero background, of `dtype` if given."""
        dtype = dtype or dense.dtype
        return dense.to(dtype, copy=True) if self.full else _gather(self, dense, dtype)

    def check(self, tensor: torch.Tensor, length: int) -> None:
        """Raise unless the tensor is a vector of this length on this device. Kernels do no such checks."""
        if tensor.shape != (length,) or tensor.device != self.device:
            raise RuntimeError(
                f"expected {length} values on {self.device}, got {tuple(tensor.shape)} on {tensor.device}"
            )


def custom_op(signature: str, fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Register a function that launches kernels as a custom op, so that `torch.compile` can trace it.

    The function's arguments are a pattern that is not full, then a plain tensor, and then any others. An
    eager call runs the function directly. A tracer sees `sparsetensor::<name>(code, numel, slots, ...)`, and
    the op finds the pattern again from its code when it runs.

    Args:
        signature: the op's schema, for the arguments after the pattern.
        fake: a function of `nnz` and those arguments, which returns empty tensors shaped like the results.
    """

    def decorate(function: _Function) -> _Function:
        def real(code: torch.Tensor, numel: int, slots: int, *args: Any) -> Any:
            find = _pattern_for_cuda_graph if _is_being_captured(code) else Pattern.from_code
            return function(find(code, numel, slots - 1), *args)

        name = _library.define(
            f"{function.__name__.lstrip('_')}(Tensor code, SymInt numel, SymInt slots, {signature[1:]}"
        )
        _library.impl(name, real, "CompositeExplicitAutograd")
        op = getattr(torch.ops.sparsetensor, name).default
        torch.library.register_fake(
            op, lambda code, numel, slots, *args: fake(slots - 1, *args), lib=_library
        )

        @wraps(function)
        def call(pattern: Pattern, tensor: torch.Tensor, *args: Any) -> Any:
            if needs_dispatcher(tensor):
                return op(pattern.code, pattern.numel, pattern.slots, tensor, *args)
            return function(pattern, tensor, *args)

        return cast(_Function, call)

    return decorate


def _is_being_captured(code: torch.Tensor) -> bool:
    return code.is_cuda and torch.cuda.is_current_stream_capturing()


def _pattern_for_cuda_graph(code: torch.Tensor, numel: int, nnz: int) -> Pattern:
    """Make a pattern for one op that a CUDA graph is capturing. It shares nothing with the interned pattern.

    The compiler replays a graph on whatever its inputs contain at that time. So the kernels may read only the
    `code` tensor and what the graph derives from it, and no cached table. That tensor may be a copy that the
    compiler made. It cannot be validated or hashed, because a capture must not synchronize with the GPU.
    """
    return Pattern(code, numel, nnz, is_bitmask=bitmask_is_smaller(numel, nnz), full=False, digest=b"")


def _backend(tensor: torch.Tensor) -> Backend:
    return torch_backend if tensor.is_complex() else backend_for(tensor.device)


# The op ignores `for_backward`, which only makes the backward pass's call differ from the forward pass's.
# Otherwise a compiler would merge the two calls, and save the dense weight for backward.
@custom_op(
    "(Tensor values, SymInt start, SymInt stop, ScalarType dtype, bool for_backward) -> Tensor",
    lambda nnz, values, start, stop, dtype, for_backward: values.new_empty(stop - start, dtype=dtype),
)
def _scatter(
    pattern: Pattern, values: torch.Tensor, start: int, stop: int, dtype: torch.dtype, for_backward: bool
) -> torch.Tensor:
    pattern.check(values, pattern.slots)
    if not 0 <= start <= stop <= pattern.numel:
        raise IndexError(f"entries {start} to {stop} are outside a buffer of {pattern.numel} entries")
    out = with_huge_pages(torch.empty(stop - start, dtype=dtype, device=pattern.device))
    if stop > start:
        _backend(out).scatter(materialized(values), pattern, out, start)
    return out


@custom_op(
    "(Tensor dense, ScalarType dtype) -> Tensor",
    lambda nnz, dense, dtype: dense.new_empty(nnz + 1, dtype=dtype),
)
def _gather(pattern: Pattern, dense: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    pattern.check(dense, pattern.numel)
    values = dense.new_empty(pattern.slots, dtype=dtype)
    if not dense.is_meta:
        _backend(dense).gather(materialized(dense), pattern, values)
    return values


@custom_op("(Tensor like) -> Tensor", lambda nnz, like: like.new_empty(nnz))
def _kept_indices(pattern: Pattern, like: torch.Tensor) -> torch.Tensor:
    if like.is_meta:
        return like.new_empty(pattern.nnz)
    return join_pieces(pattern.index_pieces(), like.new_empty(pattern.nnz))


def _from_bitmask(bitmask: torch.Tensor, numel: int) -> Pattern:
    """Return the CPU pattern of a CPU bitmask, which must have no bit set beyond `numel`."""
    with torch.inference_mode(mode=False):
        positions = Positions.of_bitmask(bitmask, numel)
    code, nnz = positions.code, positions.nnz
    if nnz == numel:
        return Pattern.all_kept(numel, code.device)
    if not bitmask_is_smaller(numel, nnz):
        return Pattern.from_indices(
            join_pieces(indices_from_bitmask(bitmask, code.dtype), code.new_empty(nnz)), numel
        )
    digest = checksum(numel, [positions.bitmask], b"bitmask")
    return _intern(Pattern(code, numel, nnz, is_bitmask=True, full=False, digest=digest))


def _address(code: torch.Tensor, numel: int) -> Hashable:
    return code.data_ptr(), code.device, code.numel(), numel


def _intern(new: Pattern) -> Pattern:
    """Return the unique object for this mask on this device. `new` becomes that object if there is none."""
    with _interning:
        pattern = _by_content.setdefault((new.digest, new.device), new)
        if not pattern.full:
            _by_address[_address(pattern.code, pattern.numel)] = pattern
    if pattern is new and new.device.type == "cuda" and not new.full:
        # Build the table here, so that no training step has to, and wait so that any stream may read it.
        _ = new.block_starts
        torch.cuda.current_stream(new.device).synchronize()
    return pattern
