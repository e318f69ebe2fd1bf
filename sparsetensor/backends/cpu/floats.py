"""Reading and writing 16-bit floats as they are stored. Numba has none, so integer types stand for them."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .features import CONVERTS_FLOAT16
from .instructions import INT16, INT32, Builder

# How a kernel names each dtype that it can convert.
STORED_AS: dict[torch.dtype, type] = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    **({torch.float16: np.int16} if CONVERTS_FLOAT16 else {}),
}
BFLOAT16, FLOAT16 = types.uint16, types.int16


def summed_as(stored: type) -> type:
    return np.float64 if stored is np.float64 else np.float32


def _shaped(like: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def _to_float32(builder: Builder, value: ir.Value, source: Any) -> ir.Value:
    floats, words = _shaped(value, ir.FloatType()), _shaped(value, INT32)
    if source == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), floats)
    if source == FLOAT16:
        return builder.fpext(builder.bitcast(value, _shaped(value, ir.HalfType())), floats)
    assert source == types.float32
    return value


def _from_float32(builder: Builder, value: ir.Value, target: Any) -> ir.Value:
    """Rounds to the nearest, and ties to even, as torch does."""
    halves, words = _shaped(value, INT16), _shaped(value, INT32)
    if target == BFLOAT16:
        bits = builder.bitcast(value, words)
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        nearest = builder.lshr(builder.add(bits, builder.add(odd, words(0x7FFF))), words(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, words(0x7FC0), nearest), halves)
    if target == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, _shaped(value, ir.HalfType())), halves)
    assert target == types.float32
    return value


def convert(builder: Builder, value: ir.Value, source: Any, target: Any) -> ir.Value:
    """LLVM code for a scalar or a vector in another of Numba's types. In the same type, it keeps its bits."""
    return value if source == target else _from_float32(builder, _to_float32(builder, value, source), target)


@intrinsic
def converted(typing_context: Any, value: Any, like: Any) -> Any:
    """A scalar in the type of a pointer's elements."""
    return like.dtype(value, like), lambda context, builder, _, args: convert(
        builder, args[0], value, like.dtype
    )


@intrinsic
def rounded(typing_context: Any, value: Any, stored: Any, operand: Any) -> Any:
    """A scalar or a vector of sums' precision, rounded as autocast rounds between the elements of two
    pointers: to the operand's type, if the stored type is another."""
    element = getattr(value, "element", value)

    def generate(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        if stored.dtype == operand.dtype:
            return args[0]
        return convert(builder, convert(builder, args[0], element, operand.dtype), operand.dtype, element)

    return value(value, stored, operand), generate
