"""Converting 16-bit floats inside kernels. Numba has no such types, so integer types stand in for them."""

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .features import CONVERTS_FLOAT16
from .instructions import INT16, INT32
from .numba_types import Builder, Context, Intrinsic, NumbaType, Signature, TypingContext, Values

# The NumPy type that represents each supported dtype in a kernel.
STORED_AS: dict[torch.dtype, type] = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    **({torch.float16: np.int16} if CONVERTS_FLOAT16 else {}),
}
BFLOAT16, FLOAT16 = types.uint16, types.int16


def summed_as(stored: type) -> type:
    """Return the type in which values of a stored type are accumulated."""
    return np.float64 if stored is np.float64 else np.float32


def _shaped(like: ir.Value, element: ir.Type) -> ir.Type:
    """Return `element`, or a vector type of it if `like` is a vector."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def _to_float32(builder: Builder, value: ir.Value, source: NumbaType) -> ir.Value:
    floats, words = _shaped(value, ir.FloatType()), _shaped(value, INT32)
    if source == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), floats)
    if source == FLOAT16:
        return builder.fpext(builder.bitcast(value, _shaped(value, ir.HalfType())), floats)
    assert source == types.float32
    return value


def _from_float32(builder: Builder, value: ir.Value, target: NumbaType) -> ir.Value:
    """Emit a conversion that rounds to nearest, with ties to even, as torch does."""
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


def convert(builder: Builder, value: ir.Value, source: NumbaType, target: NumbaType) -> ir.Value:
    """Emit the conversion of a scalar or a vector between two types. Equal types keep their bits."""
    return value if source == target else _from_float32(builder, _to_float32(builder, value, source), target)


@intrinsic
def converted(typing_context: TypingContext, value: NumbaType, like: NumbaType) -> Intrinsic:
    """Convert a scalar to the type of the elements that `like` points to."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        number, _ = args
        return convert(builder, number, value, like.dtype)

    return like.dtype(value, like), generate


@intrinsic
def rounded(
    typing_context: TypingContext, value: NumbaType, stored: NumbaType, operand: NumbaType
) -> Intrinsic:
    """Round a scalar or a vector as autocast would round a weight, without changing its type.

    `stored` and `operand` are pointers, of which only the element types are used. If the two types differ,
    the value is rounded to the operand's precision.
    """
    element = getattr(value, "element", value)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        number, _, _ = args
        if stored.dtype == operand.dtype:
            return number
        return convert(builder, convert(builder, number, element, operand.dtype), operand.dtype, element)

    return value(value, stored, operand), generate
