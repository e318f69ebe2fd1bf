"""A SIMD vector type for Numba, one or several registers wide, and the operations on it.

Loads and stores convert between the vector's type and the pointer's. A wide tile of bfloat16 holds *pairs*:
two tokens in each 32-bit lane, which halves the bytes that are loaded per weight. An argument named `like`
only supplies a type.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.extending import intrinsic, models, register_model

from . import instructions
from .features import HAS_BFLOAT16_DOT, REGISTER_BYTES
from .floats import BFLOAT16, convert
from .instructions import (
    INT16,
    INT32,
    INT64,
    joined,
    lanes_of,
    load_as,
    multiply_add,
    shuffle,
    splat,
    store_at,
)
from .numba_types import Builder, Context, Intrinsic, NumbaType, Signature, TypingContext, Values

# The element type of a vector whose lanes each hold two bfloat16.
PAIRS = types.uint32


class VectorType(types.Type):
    """Numba's type for a vector of `width` elements, which is compiled to an LLVM vector."""

    def __init__(self, element: NumbaType, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"Vector({element}, {width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _lanes(element: NumbaType) -> int:
    return REGISTER_BYTES * 8 // element.bitwidth


def _registers(builder: Builder, vector: ir.Value, count: int) -> list[ir.Value]:
    """Split a vector into parts of `count` lanes."""
    return [lanes_of(builder, vector, first, count) for first in range(0, vector.type.count, count)]


def widen_pairs(builder: Builder, pairs: ir.Value) -> ir.Value:
    """Emit the widening of pairs of bfloat16 to float32: all the lower halves, and then all the upper."""
    halves = builder.shl(pairs, pairs.type(16)), builder.and_(pairs, pairs.type(-0x10000))
    return builder.bitcast(joined(builder, halves), ir.VectorType(ir.FloatType(), 2 * pairs.type.count))


def _interleaved(first: int, second: int) -> list[int]:
    """Return the shuffle indices that interleave two runs of four 16-bit lanes, in each 128 bits."""
    return [start + run + half for run in range(0, 32, 8) for half in range(4) for start in (first, second)]


def _make_pairs(builder: Builder, floats: ir.Value) -> ir.Value:
    """Narrow floats that came from bfloat16 to pairs, in the order that `add_two_scaled` reads fastest."""
    half = floats.type.count // 2
    low, high = _registers(builder, builder.bitcast(floats, ir.VectorType(INT32, 2 * half)), half)
    if not HAS_BFLOAT16_DOT:
        return builder.or_(builder.lshr(low, low.type(16)), high)
    halves = builder.bitcast(floats, ir.VectorType(INT16, 4 * half))
    tokens = [side + run + lane for run in range(0, half, 4) for side in (0, half) for lane in range(4)]
    return builder.bitcast(shuffle(builder, halves, halves, [2 * token + 1 for token in tokens]), low.type)


def _floats(builder: Builder, vector: ir.Value, kind: VectorType) -> ir.Value:
    return widen_pairs(builder, vector) if kind.element == PAIRS else vector


def _read(
    context: Context, builder: Builder, pointer: ir.Value, source: NumbaType, kind: VectorType
) -> ir.Value:
    stored = load_as(builder, ir.VectorType(context.get_data_type(source), kind.width), pointer)
    return convert(builder, stored, source, kind.element)


def _in_tile(like: VectorType, tile: NumbaType) -> VectorType:
    """Return the type in which a tile stores a vector like this one."""
    return VectorType(PAIRS, like.width // 2) if tile.dtype == PAIRS else like


@intrinsic(prefer_literal=True)
def zeros(typing_context: TypingContext, element: NumbaType, registers: NumbaType) -> Intrinsic:
    """Return zeros of a NumPy float type, a constant number of registers wide."""
    result = VectorType(element.instance_type, _lanes(element.instance_type) * registers.literal_value)
    return result(element, registers), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def eight_of(typing_context: TypingContext, start: NumbaType) -> Intrinsic:
    """Return eight zeros of a pointer's type."""
    result = VectorType(start.dtype, 8)
    return result(start), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def width(typing_context: TypingContext, vector: NumbaType) -> Intrinsic:
    """Return how many lanes a vector has."""
    return types.int64(vector), lambda *_: INT64(vector.width)


@intrinsic
def lanes(typing_context: TypingContext, vector: NumbaType) -> Intrinsic:
    """Return how many of a vector's lanes fill one register."""
    return types.int64(vector), lambda *_: INT64(_lanes(vector.element))


@intrinsic
def full(typing_context: TypingContext, like: NumbaType, value: NumbaType) -> Intrinsic:
    """Return a vector like this one, with `value` in every lane."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        vector, scalar = args
        return splat(builder, vector.type, scalar)

    return like(like, like.element), generate


@intrinsic
def load(typing_context: TypingContext, like: NumbaType, start: NumbaType, offset: NumbaType) -> Intrinsic:
    """Load a vector like this one from `start[offset]` on."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        _, start_ptr, first = args
        return _read(context, builder, builder.gep(start_ptr, [first]), start.dtype, like)

    return like(like, start, types.int64), generate


@intrinsic
def store(typing_context: TypingContext, vector: NumbaType, start: NumbaType, offset: NumbaType) -> Intrinsic:
    """Store a vector from `start[offset]` on."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        contents, start_ptr, first = args
        store_at(
            builder, convert(builder, contents, vector.element, start.dtype), builder.gep(start_ptr, [first])
        )

    return types.void(vector, start, types.int64), generate


@intrinsic
def add(typing_context: TypingContext, left: NumbaType, right: NumbaType) -> Intrinsic:
    return left(left, left), lambda context, builder, _, args: builder.fadd(*args)


@intrinsic
def vector_in(
    typing_context: TypingContext, like: NumbaType, tile: NumbaType, number: NumbaType
) -> Intrinsic:
    """Return a pointer to vector `number` of a tile."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        _, tile_ptr, index = args
        return builder.gep(tile_ptr, [builder.mul(index, INT64(_in_tile(like, tile).width))])

    return tile(like, tile, types.int64), generate


@intrinsic
def pick(typing_context: TypingContext, like: NumbaType, tile: NumbaType, number: NumbaType) -> Intrinsic:
    """Load vector `number` of a tile, in the form in which the tile stores it."""
    result = _in_tile(like, tile)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        _, tile_ptr, index = args
        place = builder.gep(tile_ptr, [builder.mul(index, INT64(result.width))])
        return _read(context, builder, place, tile.dtype, result)

    return result(like, tile, types.int64), generate


@intrinsic
def as_picked(typing_context: TypingContext, vector: NumbaType, tile: NumbaType) -> Intrinsic:
    """Convert a vector to the form in which a tile would store it."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        floats, _ = args
        return _make_pairs(builder, floats) if tile.dtype == PAIRS else floats

    return _in_tile(vector, tile)(vector, tile), generate


@intrinsic
def add_scaled(
    typing_context: TypingContext, total: NumbaType, scale: NumbaType, vector: NumbaType
) -> Intrinsic:
    """Return `total + scale * vector`. The vector may be in the form in which a tile stores it."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        sums, factor, terms = args
        return multiply_add(builder, splat(builder, sums.type, factor), _floats(builder, terms, vector), sums)

    return total(total, total.element, vector), generate


@intrinsic
def add_two_scaled(
    typing_context: TypingContext, total: NumbaType, scales: NumbaType, first: NumbaType, second: NumbaType
) -> Intrinsic:
    """Return `total + scales[0] * first + scales[1] * second`, for two vectors picked from a tile.

    bfloat16 scales use the CPU's dot product instruction, which needs each token's two entries adjacent.
    """

    def by_floats(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        result, scales_ptr, *vectors = args
        for number, vector in enumerate(vectors):
            scale = splat(builder, result.type, builder.load(builder.gep(scales_ptr, [INT64(number)])))
            result = multiply_add(builder, scale, _floats(builder, vector, first), result)
        return result

    def by_dot_products(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        sums, scales_ptr, *vectors = args
        both_scales = splat(builder, ir.VectorType(INT32, 16), load_as(builder, INT32, scales_ptr))
        halves = ir.VectorType(INT16, 2 * first.width)
        registers = list(zip(*(_registers(builder, builder.bitcast(one, halves), 32) for one in vectors)))
        entries = [
            builder.bitcast(shuffle(builder, a, b, _interleaved(side, 32 + side)), both_scales.type)
            for side in (0, 4)
            for a, b in registers
        ]
        totals = _registers(builder, sums, 16)
        return joined(
            builder,
            [instructions.dot_pairs(builder, both_scales, two, one) for one, two in zip(totals, entries)],
        )

    return total(total, scales, first, first), by_dot_products if scales.dtype == BFLOAT16 else by_floats


@intrinsic
def partial_dot(typing_context: TypingContext, left: NumbaType, right: NumbaType) -> Intrinsic:
    """Return one register, whose lanes add up to the dot product of two vectors."""
    element = types.float32 if left.element == PAIRS else left.element
    result = VectorType(element, _lanes(element))

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        if left.element == PAIRS and HAS_BFLOAT16_DOT:
            total = context.get_value_type(result)(None)
            for a, b in zip(*(_registers(builder, arg, 16) for arg in args)):
                total = instructions.dot_pairs(builder, a, b, total)
            return total
        first, *rest = zip(*(_registers(builder, _floats(builder, arg, left), result.width) for arg in args))
        total = builder.fmul(*first)
        for a, b in rest:
            total = multiply_add(builder, a, b, total)
        return total

    return result(left, left), generate


def _fold(builder: Builder, first: ir.Value, second: ir.Value, run: int) -> ir.Value:
    """Add the upper two of every four lanes to the lower two, for two vectors at once.

    In the result, the two vectors' sums alternate in runs of `run` lanes. Adding neighbouring lanes instead
    would compile to x86's horizontal add, which is slower.
    """
    count = first.type.count
    within = [0, count, 1, count + 1] if run == 1 else [0, 1, count, count + 1]
    low = [base + lane for base in range(0, count, 4) for lane in within]
    return builder.fadd(*(shuffle(builder, first, second, [pick + half for pick in low]) for half in (0, 2)))


def _swap_runs(builder: Builder, first: ir.Value, second: ir.Value, run: int) -> tuple[ir.Value, ir.Value]:
    """Exchange the odd runs of `first` with the even runs of `second`: one stage of a transpose."""
    count = first.type.count
    low = [lane + count - run if lane & run else lane for lane in range(count)]
    return shuffle(builder, first, second, low), shuffle(builder, first, second, [pick + run for pick in low])


@intrinsic
def add_sums(
    typing_context: TypingContext, start: NumbaType, offset: NumbaType, vectors: NumbaType
) -> Intrinsic:
    """Do `start[offset + n] += sum(vectors[n])`, for a tuple of one or four vectors of one register each."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        start_ptr, first, terms = args
        a, b, c, d = cgutils.unpack_tuple(builder, terms) * (4 // len(vectors))
        sums = _fold(builder, _fold(builder, a, b, 1), _fold(builder, c, d, 1), 2)
        while (half := sums.type.count // 2) >= 4:
            sums = builder.fadd(*(shuffle(builder, sums, sums, range(i, i + half)) for i in (0, half)))
        sums = shuffle(builder, sums, sums, range(len(vectors)))
        target = builder.gep(start_ptr, [first])
        store_at(builder, builder.fadd(load_as(builder, sums.type, target), sums), target)

    return types.void(start, types.int64, vectors), generate


@intrinsic
def transpose_square(
    typing_context: TypingContext,
    like: NumbaType,
    source: NumbaType,
    source_stride: NumbaType,
    target: NumbaType,
    target_stride: NumbaType,
) -> Intrinsic:
    """Transpose `lanes(like)` rows of as many elements. A stride is the distance between two rows."""
    count = _lanes(like.element)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        _, source_ptr, source_pitch, target_ptr, target_pitch = args

        def row(start: ir.Value, stride: ir.Value, number: int) -> ir.Value:
            return builder.gep(start, [builder.mul(stride, INT64(number))])

        register = VectorType(like.element, count)
        rows = [
            _read(context, builder, row(source_ptr, source_pitch, number), source.dtype, register)
            for number in range(count)
        ]
        for run in (2**stage for stage in range(count.bit_length() - 1)):
            for number in (number for number in range(count) if not number & run):
                rows[number], rows[number + run] = _swap_runs(builder, rows[number], rows[number + run], run)
        for number, contents in enumerate(rows):
            store_at(
                builder,
                convert(builder, contents, like.element, target.dtype),
                row(target_ptr, target_pitch, number),
            )

    return types.void(like, source, types.int64, target, types.int64), generate
