"""Helpers that emit LLVM code for single instructions, both portable and specific to one kind of CPU."""

from collections.abc import Sequence

from llvmlite import binding, ir
from numba.core import cgutils

from .features import PATH, VectorPath
from .numba_types import Builder

INT8, INT16, INT32, INT64 = (ir.IntType(width) for width in (8, 16, 32, 64))


def call_intrinsic(builder: Builder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call the LLVM intrinsic of this name, whose result has the type `result`."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def shuffle(builder: Builder, first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
    """Return the picked lanes of two vectors. The lanes of `second` are numbered after those of `first`."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(picks))(list(picks)))


def lanes_of(builder: Builder, vector: ir.Value, first: int, count: int) -> ir.Value:
    """Return `count` consecutive lanes of a vector."""
    return shuffle(builder, vector, vector, range(first, first + count))


def joined(builder: Builder, vectors: Sequence[ir.Value]) -> ir.Value:
    """Concatenate vectors of equal width. The number of vectors must be a power of two."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [shuffle(builder, low, high, lanes) for low, high in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def splat(builder: Builder, vector: ir.VectorType, scalar: ir.Value) -> ir.Value:
    """Return a vector with `scalar` in every lane."""
    first = builder.insert_element(vector(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, first, first, [0] * vector.count)


def load_as(builder: Builder, kind: ir.Type, pointer: ir.Value) -> ir.Value:
    """Load a value of this type through any pointer, aligned or not."""
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def store_at(builder: Builder, value: ir.Value, pointer: ir.Value) -> None:
    """Store a value through any pointer, aligned or not."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def multiply_add(builder: Builder, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    """Return `left * right + total`, fused where the CPU can."""
    name = f"llvm.fmuladd.v{total.type.count}f{32 if total.type.element == ir.FloatType() else 64}"
    return call_intrinsic(builder, name, total.type, left, right, total)


def table_row(
    builder: Builder, name: str, rows: Sequence[Sequence[int]], element: ir.Type, number: ir.Value
) -> ir.Value:
    """Load row `number` of a constant table as a vector. The table is emitted once for each `name`."""
    row = ir.VectorType(element, len(rows[0]))
    table = builder.module.globals.get(name)
    if table is None:
        contents = ir.ArrayType(row, len(rows))([row(list(one)) for one in rows])
        table = cgutils.global_constant(builder.module, name, contents, linkage="linkonce_odr")
        table.align = 64
    return builder.load(builder.gep(table, [INT64(0), number]))


def pick_bytes(builder: Builder, source: ir.Value, picks: ir.Value) -> ir.Value:
    """Return a vector whose byte i is byte `picks[i]` of `source`, or zero if `picks[i]` is -1.

    Each group of 16 bytes can pick only from the same group.
    """
    if PATH is VectorPath.NEON:
        name = "llvm.aarch64.neon.tbl1.v16i8"
    else:
        name = "llvm.x86.avx2.pshuf.b" if source.type.count == 32 else "llvm.x86.ssse3.pshuf.b.128"
    return call_intrinsic(builder, name, source.type, source, picks)


def pick_words(builder: Builder, source: ir.Value, picks: ir.Value) -> ir.Value:
    """Return eight 32-bit lanes, where lane i is lane `picks[i] % 8` of `source`. It needs AVX2."""
    return call_intrinsic(builder, "llvm.x86.avx2.permd", source.type, source, picks)


def expand_load(builder: Builder, pointer: ir.Value, flags: ir.Value, others: ir.Value) -> ir.Value:
    """Load consecutive integers into the flagged lanes of `others`. Without AVX-512, each lane branches."""
    vector = others.type
    name = f"llvm.masked.expandload.v{vector.count}i{vector.element.width}"
    return call_intrinsic(
        builder, name, vector, builder.bitcast(pointer, vector.element.as_pointer()), flags, others
    )


def compress_store(builder: Builder, vector: ir.Value, pointer: ir.Value, flags: ir.Value) -> None:
    """Store the flagged lanes as consecutive integers, which is the reverse of `expand_load`."""
    name = f"llvm.masked.compressstore.v{vector.type.count}i{vector.type.element.width}"
    target = builder.bitcast(pointer, vector.type.element.as_pointer())
    call_intrinsic(builder, name, ir.VoidType(), vector, target, flags)


def fresh_zeros(builder: Builder, vector: ir.VectorType) -> ir.Value:
    """Return zeros that LLVM cannot optimise away, for AVX-512 to expand or compress into.

    LLVM would otherwise use the zero-masking form of those instructions, which on AMD has a false dependency
    on the register's old contents.
    """
    return builder.asm(ir.FunctionType(vector, [vector]), "", "=v,0", [vector(None)], side_effect=False)


def expand_lanes(builder: Builder, source: ir.Value, flags: ir.Value) -> ir.Value:
    """Move the first integer lanes to the flagged ones, and zero the others. It needs AVX-512."""
    return _move_lanes(builder, "llvm.x86.avx512.mask.expand", source, flags)


def compress_lanes(builder: Builder, source: ir.Value, flags: ir.Value) -> ir.Value:
    """Move the flagged integer lanes to the first ones, and zero the others. It needs AVX-512."""
    return _move_lanes(builder, "llvm.x86.avx512.mask.compress", source, flags)


def _move_lanes(builder: Builder, instruction: str, source: ir.Value, flags: ir.Value) -> ir.Value:
    name = f"{instruction}.v{source.type.count}i{source.type.element.width}"
    return call_intrinsic(builder, name, source.type, source, fresh_zeros(builder, source.type), flags)


class _BFloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def dot_pairs(builder: Builder, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    """Return `total[i] + dot(left[i], right[i])` for each of sixteen lanes. It needs AVX-512 BF16.

    Each lane of `left` and of `right` holds a pair of bfloat16 numbers. Each lane of `total` is a float32.
    """
    if binding.llvm_version_info[0] >= 16:  # Older releases take the pairs as integers.
        left, right = (builder.bitcast(pairs, ir.VectorType(_BFloat(), 32)) for pairs in (left, right))
    return call_intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, left, right)
