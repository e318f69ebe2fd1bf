"""Non-temporal stores, which write whole cache lines to memory without going through the cache."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .numba_types import Builder, Context, Intrinsic, NumbaType, Signature, TypingContext, Values

LINE_BYTES = 64


def _line_type(pointer: NumbaType) -> ir.VectorType:
    width = pointer.dtype.bitwidth
    return ir.VectorType(ir.IntType(width), LINE_BYTES * 8 // width)


def _line_at(builder: Builder, line: ir.VectorType, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [offset]), line.as_pointer())


@intrinsic
def line_length(typing_context: TypingContext, target: NumbaType) -> Intrinsic:
    """Return how many of a pointer's elements fill a cache line."""
    return types.int64(target), lambda *_: ir.IntType(64)(_line_type(target).count)


@intrinsic
def stream_line(
    typing_context: TypingContext, target: NumbaType, source: NumbaType, offset: NumbaType
) -> Intrinsic:
    """Copy a cache line to an aligned address, bypassing the cache. Call `finish_streaming` at the end."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        target_ptr, source_ptr, first = args
        line = _line_type(target)
        contents = builder.load(_line_at(builder, line, source_ptr, first), align=1)
        store = builder.store(contents, _line_at(builder, line, target_ptr, first), align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(target, source, types.int64), generate


@intrinsic
def finish_streaming(typing_context: TypingContext) -> Intrinsic:
    """Make the streamed lines visible to other threads."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        builder.fence("seq_cst")

    return types.void(), generate
