"""Raw pointers, scratch memory and prefetching for kernels, which access tensors by address.

`Tensor.numpy()` would take longer than a small kernel, and would make the storage permanently unresizable.
"""

import threading

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .features import IS_AMD
from .instructions import INT32, INT64, call_intrinsic
from .numba_types import Builder, Context, Generate, Intrinsic, NumbaType, Signature, TypingContext, Values

# Each thread keeps its work memory up to this size. New memory would miss the caches, and often has to be
# paged in, which takes as long as a narrow layer's product.
_MAX_KEPT_BYTES = 8 * 2**20
_BITS = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}


def bits_type(dtype: torch.dtype) -> type:
    """Return the integer type that is as wide as a dtype."""
    return _BITS[dtype.itemsize]


class _Kept(threading.local):
    """A thread's work memory: its usable size, and its owner with its address."""

    nbytes = -1
    memory: tuple[object, int] = None, 0


_kept = _Kept()


def workspace(nbytes: int) -> tuple[object, int]:
    """Return scratch memory for a kernel, as its owner and its address, which is aligned to a cache line.

    Keep a reference to the owner until the kernel ends. The thread's next call may return the same memory.
    """
    if nbytes <= _kept.nbytes:
        return _kept.memory
    owner = np.empty(nbytes + 64, np.uint8)
    memory = owner, (owner.ctypes.data + 63) & -64
    if nbytes <= _MAX_KEPT_BYTES:
        _kept.nbytes, _kept.memory = nbytes, memory
    return memory


@intrinsic
def pointer(typing_context: TypingContext, address: NumbaType, element: NumbaType) -> Intrinsic:
    """Turn an address into a pointer to elements of a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        integer, _ = args
        return builder.inttoptr(integer, context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def pointer_like(typing_context: TypingContext, like: NumbaType, address: NumbaType) -> Intrinsic:
    """Turn an address into a pointer of the same type as `like`."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        other, integer = args
        return builder.inttoptr(integer, other.type)

    return like(like, types.int64), generate


@intrinsic
def shift(typing_context: TypingContext, start: NumbaType, offset: NumbaType) -> Intrinsic:
    """Return the pointer advanced by `offset` elements."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        start_ptr, elements = args
        return builder.gep(start_ptr, [elements])

    return start(start, types.int64), generate


@intrinsic
def address_of(typing_context: TypingContext, start: NumbaType) -> Intrinsic:
    return types.int64(start), lambda context, builder, _, args: builder.ptrtoint(*args, INT64)


@intrinsic(prefer_literal=True)
def scratch(typing_context: TypingContext, like: NumbaType, count: NumbaType) -> Intrinsic:
    """Reserve a constant `count` of elements, of the type that `like` points to, on the caller's stack."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        memory = cgutils.alloca_once(builder, context.get_data_type(like.dtype), count.literal_value)
        memory.align = 64
        return memory

    return like(like, count), generate


@intrinsic
def read_fields(typing_context: TypingContext, address: NumbaType, fields: NumbaType) -> Intrinsic:
    """Read consecutive int64 from an address, as an instance of the NamedTuple class `fields`."""
    result = types.NamedUniTuple(types.int64, len(fields.instance_class._fields), fields.instance_class)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        integer, _ = args
        return builder.load(builder.inttoptr(integer, context.get_value_type(result).as_pointer()))

    return result(types.int64, fields), generate


@intrinsic
def atomic_increment(typing_context: TypingContext, address: NumbaType) -> Intrinsic:
    """Add one to an int64 that threads share, and return the sum.

    Whatever other threads wrote before their own increments is then visible.
    """

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        before = builder.atomic_rmw("add", builder.inttoptr(*args, INT64.as_pointer()), INT64(1), "acq_rel")
        return builder.add(before, INT64(1))

    return types.int64(types.int64), generate


def _prefetching(locality: int) -> Generate:
    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        start_ptr, elements = args
        address = builder.bitcast(builder.gep(start_ptr, [elements]), cgutils.voidptr_t)
        is_write, is_data = INT32(0), INT32(1)
        call_intrinsic(
            builder, "llvm.prefetch.p0", ir.VoidType(), address, is_write, INT32(locality), is_data
        )

    return generate


@intrinsic
def prefetch(typing_context: TypingContext, start: NumbaType, offset: NumbaType) -> Intrinsic:
    """Start bringing an element into the L2 cache. Harmless at any address."""
    return types.void(start, types.int64), _prefetching(locality=2)


@intrinsic
def prefetch_once(typing_context: TypingContext, start: NumbaType, offset: NumbaType) -> Intrinsic:
    """Prefetch an element that is read only once, and so should not evict other data from the caches.

    Only AMD gets the non-temporal hint. On Intel that hint bypasses the L2 cache, and streaming from memory
    is slower without that cache.
    """
    return types.void(start, types.int64), _prefetching(locality=0 if IS_AMD else 2)


@intrinsic
def call_kernel(
    typing_context: TypingContext,
    kernel_at: NumbaType,
    arguments_at: NumbaType,
    part: NumbaType,
    parts: NumbaType,
) -> Intrinsic:
    """Call the compiled kernel at an address."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        kernel = ir.FunctionType(ir.VoidType(), [INT64] * 3)
        address, *arguments = args
        builder.call(builder.inttoptr(address, kernel.as_pointer()), arguments)

    return types.void(*[types.int64] * 4), generate
