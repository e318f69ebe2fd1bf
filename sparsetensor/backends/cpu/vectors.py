"""Floating-point vectors that Numba keeps in registers: one register wide, or several."""

from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

# To Numba: a `VectorType`.
Vector = Any

# From the same features that Numba compiles for, and keys its cache by.
_FEATURES = numba.config.CPU_FEATURES
_FEATURES = binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class VectorType(types.Type):
    def __init__(self, element: Any, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"Vector({element}, {width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _lanes(element: Any) -> int:
    return REGISTER_BYTES * 8 // element.bitwidth


def _shuffle(builder: Any, first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(picks))(list(picks)))


def splat(builder: Any, vector: ir.VectorType, scalar: ir.Value) -> ir.Value:
    """LLVM code for a vector with `scalar` in every lane."""
    first = builder.insert_element(vector(ir.Undefined), scalar, _INT32(0))
    return _shuffle(builder, first, first, [0] * vector.count)


def _at(builder: Any, start: ir.Value, offset: ir.Value, vector: ir.VectorType) -> ir.Value:
    return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())


def _multiply_add(builder: Any, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    vector = total.type
    name = f"llvm.fmuladd.v{vector.count}f{32 if vector.element == ir.FloatType() else 64}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector] * 3), name)
    return builder.call(function, [left, right, total])


@intrinsic(prefer_literal=True)
def zeros(typing_context: Any, element: Any, registers: Any) -> Any:
    """A vector of a NumPy float type, a constant number of registers wide. Of none: one lane."""
    result = VectorType(element.instance_type, _lanes(element.instance_type) * registers.literal_value or 1)
    return result(element, registers), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def width(typing_context: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: _INT64(vector.width)


@intrinsic
def lanes(typing_context: Any, start: Any) -> Any:
    """How many of a pointer's elements fill a register."""
    return types.int64(start), lambda *_: _INT64(_lanes(start.dtype))


@intrinsic
def full(typing_context: Any, like: Any, value: Any) -> Any:
    return like(like, like.element), lambda context, builder, _, args: splat(builder, args[0].type, args[1])


@intrinsic
def load(typing_context: Any, like: Any, start: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_at(builder, args[1], args[2], args[0].type), align=1)

    return like(like, start, types.int64), generate


@intrinsic
def store(typing_context: Any, vector: Any, start: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[0], _at(builder, args[1], args[2], args[0].type), align=1)

    return types.void(vector, start, types.int64), generate


@intrinsic
def add(typing_context: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, _, args: builder.fadd(*args)


@intrinsic
def add_scaled(typing_context: Any, total: Any, scale: Any, vector: Any) -> Any:
    """`total + scale * vector`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _multiply_add(builder, splat(builder, args[0].type, args[1]), args[2], args[0])

    return total(total, total.element, total), generate


@intrinsic
def partial_dot(typing_context: Any, left: Any, right: Any) -> Any:
    """One register, whose lanes add up to the dot product."""
    count = _lanes(left.element)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if left.width < count:
            product = builder.fmul(*args)
            return _shuffle(builder, product, product.type(None), [0] + [1] * (count - 1))
        total = None
        for first in range(0, left.width, count):
            a, b = (_shuffle(builder, arg, arg, range(first, first + count)) for arg in args)
            total = builder.fmul(a, b) if total is None else _multiply_add(builder, a, b, total)
        return total

    return VectorType(left.element, count)(left, left), generate


def _fold(builder: Any, first: ir.Value, second: ir.Value, run: int) -> ir.Value:
    """Add each run of `run` lanes to its neighbour, for two vectors at once."""
    low, high = _swap_runs(builder, first, second, run)
    return builder.fadd(low, high)


def _swap_runs(builder: Any, first: ir.Value, second: ir.Value, run: int) -> tuple[ir.Value, ir.Value]:
    """Exchange the odd runs of `first` with the even runs of `second`: one stage of a transpose."""
    count = first.type.count
    low = [lane + count - run if lane & run else lane for lane in range(count)]
    return _shuffle(builder, first, second, low), _shuffle(
        builder, first, second, [pick + run for pick in low]
    )


@intrinsic
def add_sums(typing_context: Any, start: Any, offset: Any, vectors: Any) -> Any:
    """Add the sum of each of a tuple of one or four one-register vectors to consecutive elements.

    Either way the lanes add up in the same order, so a result does not depend on its neighbours.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, b, c, d = cgutils.unpack_tuple(builder, args[2]) * (4 // len(vectors))
        sums = _fold(builder, _fold(builder, a, b, 1), _fold(builder, c, d, 1), 2)
        while (half := sums.type.count // 2) >= 4:
            sums = builder.fadd(*(_shuffle(builder, sums, sums, range(i, i + half)) for i in (0, half)))
        sums = _shuffle(builder, sums, sums, range(len(vectors)))
        target = _at(builder, args[0], args[1], sums.type)
        builder.store(builder.fadd(builder.load(target, align=1), sums), target, align=1)

    return types.void(start, types.int64, vectors), generate


@intrinsic
def transpose_square(
    typing_context: Any, source: Any, source_step: Any, target: Any, target_step: Any
) -> Any:
    """Transpose `lanes` rows of `lanes` elements. A step is the distance between two rows."""
    count = _lanes(source.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        register = ir.VectorType(context.get_value_type(source.dtype), count)

        def row(start: ir.Value, step: ir.Value, number: int) -> ir.Value:
            return _at(builder, start, builder.mul(step, _INT64(number)), register)

        rows = [builder.load(row(args[0], args[1], number), align=1) for number in range(count)]
        for run in (2**stage for stage in range(count.bit_length() - 1)):
            for number in (number for number in range(count) if not number & run):
                rows[number], rows[number + run] = _swap_runs(builder, rows[number], rows[number + run], run)
        for number, contents in enumerate(rows):
            builder.store(contents, row(args[2], args[3], number), align=1)

    return types.void(source, types.int64, source, types.int64), generate
