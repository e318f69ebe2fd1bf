"""Writing whole cache lines past the cache."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LINE_BYTES = 64


def _line_type(pointer: Any) -> ir.VectorType:
    width = pointer.dtype.bitwidth
    return ir.VectorType(ir.IntType(width), LINE_BYTES * 8 // width)


def _line_at(builder: Any, line: ir.VectorType, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [offset]), line.as_pointer())


@intrinsic
def line_length(typing_context: Any, target: Any) -> Any:
    """How many of a pointer's elements fill a line."""
    return types.int64(target), lambda *_: ir.IntType(64)(_line_type(target).count)


@intrinsic
def stream_line(typing_context: Any, target: Any, source: Any, offset: Any) -> Any:
    """Copy a line past the cache, to an aligned address. Call `finish_streaming` after the last."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = _line_type(target)
        contents = builder.load(_line_at(builder, line, args[1], args[2]), align=1)
        store = builder.store(contents, _line_at(builder, line, args[0], args[2]), align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(target, source, types.int64), generate


@intrinsic
def finish_streaming(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate
