"""How kernels reach memory: by address.

`Tensor.numpy()` would cost more than a small kernel does, and leave the storage unresizable for good.
"""

import threading
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..allocation import temporary
from .features import IS_AMD

# To Numba: a typed pointer, subscripted without any check.
Pointer = Any

# Each thread keeps work memory of this size, since allocating it takes as long as a small kernel does.
_KEPT_BYTES = 2**18
_this_thread = threading.local()
_HOST = torch.device("cpu")
_INT64 = ir.IntType(64)
_BITS = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}


def bits_type(tensor: torch.Tensor) -> type:
    """The integer type as wide as the tensor's elements."""
    return _BITS[tensor.element_size()]


def workspace(nbytes: int) -> tuple[Any, int]:
    """Memory for a kernel to work in: its owner, to be held until the kernel ends, and its address.

    The thread's next call may give the same memory.
    """
    if nbytes > _KEPT_BYTES:
        large = temporary(nbytes, torch.uint8, _HOST)
        return large, large.data_ptr()
    if not hasattr(_this_thread, "workspace"):
        small = np.empty(_KEPT_BYTES + 64, np.uint8)
        _this_thread.workspace = small, (small.ctypes.data + 63) & -64
    return _this_thread.workspace


@intrinsic
def pointer(typing_context: Any, address: Any, element: Any) -> Any:
    """A pointer to elements of a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def like_at(typing_context: Any, like: Any, address: Any) -> Any:
    """A pointer like this one, to another address."""
    return like(like, types.int64), lambda context, builder, _, args: builder.inttoptr(args[1], args[0].type)


@intrinsic
def shift(typing_context: Any, start: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on."""
    return start(start, types.int64), lambda context, builder, signature, args: builder.gep(args[0], args[1:])


@intrinsic
def address_of(typing_context: Any, start: Any) -> Any:
    return types.int64(start), lambda context, builder, signature, args: builder.ptrtoint(args[0], _INT64)


@intrinsic(prefer_literal=True)
def scratch(typing_context: Any, like: Any, count: Any) -> Any:
    """A pointer like this one to a constant `count` of elements on the stack, until the function returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(builder, context.get_data_type(like.dtype), count.literal_value)
        memory.align = 64
        return memory

    return like(like, count), generate


@intrinsic(prefer_literal=True)
def integers(typing_context: Any, address: Any, count: Any) -> Any:
    """The tuple of a constant `count` of int64 at this address: a kernel's arguments."""
    result = types.UniTuple(types.int64, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(result).as_pointer()))

    return result(types.int64, count), generate


@intrinsic
def named(typing_context: Any, address: Any, fields: Any) -> Any:
    """`integers`, as the fields of a NamedTuple class."""
    result = types.NamedUniTuple(types.int64, len(fields.instance_class._fields), fields.instance_class)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(result).as_pointer()))

    return result(types.int64, fields), generate


@intrinsic
def count_up(typing_context: Any, address: Any) -> Any:
    """Add one to an int64 that threads share, and return the sum. What those before wrote is then visible."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        before = builder.atomic_rmw(
            "add", builder.inttoptr(args[0], _INT64.as_pointer()), _INT64(1), "acq_rel"
        )
        return builder.add(before, _INT64(1))

    return types.int64(types.int64), generate


def _prefetching(locality: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], args[1:]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, locality, 1))])  # To read; data.

    return generate


@intrinsic
def prefetch(typing_context: Any, start: Any, offset: Any) -> Any:
    """Start bringing an element into the L2 cache. Harmless at any address."""
    return types.void(start, types.int64), _prefetching(locality=2)


@intrinsic
def prefetch_once(typing_context: Any, start: Any, offset: Any) -> Any:
    """`prefetch`, for what is read once, and so should push nothing else out of the caches.

    Intel's form of that hint bypasses the L2 cache, which a stream from memory needs.
    """
    return types.void(start, types.int64), _prefetching(locality=0 if IS_AMD else 2)


@intrinsic
def call(typing_context: Any, kernel_at: Any, arguments_at: Any, part: Any, parts: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kernel = ir.FunctionType(ir.VoidType(), [_INT64] * 3)
        builder.call(builder.inttoptr(args[0], kernel.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), generate
