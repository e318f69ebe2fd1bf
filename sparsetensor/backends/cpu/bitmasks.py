"""SIMD operations on a bitmask: expanding packed values into a vector, the reverse, and listing set bits.

A step is one such operation, on one vector of consecutive entries. `marks` is an integer whose bits say which
of a step's entries are kept. A step may read or write as many packed values as it has entries, so the caller
must leave that much room. `features.py` lists the instructions that each CPU uses.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from . import instructions
from .features import HAS_AVX2, HAS_AVX512, PATH, VectorPath
from .floats import BFLOAT16, convert
from .instructions import INT8, INT16, INT32, INT64, joined, lanes_of, load_as, splat, store_at, table_row
from .numba_types import Builder, Context, Intrinsic, NumbaType, Signature, TypingContext, Values
from .vectors import PAIRS, VectorType, widen_pairs


@intrinsic
def count_bits(typing_context: TypingContext, word: NumbaType) -> Intrinsic:
    """Count the set bits of an int64."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(*args)


@intrinsic
def word_at(typing_context: TypingContext, bitmask: NumbaType, position: NumbaType) -> Intrinsic:
    """Return the 64 bits of a bitmask from any position on. It reads 9 bytes."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        bitmask_ptr, bit = args
        byte = builder.gep(bitmask_ptr, [builder.lshr(bit, INT64(3))])
        low, high = (
            load_as(builder, INT64, byte),
            builder.zext(builder.load(builder.gep(byte, [INT64(8)])), INT64),
        )
        return instructions.call_intrinsic(
            builder, "llvm.fshr.i64", INT64, high, low, builder.and_(bit, INT64(7))
        )

    return types.int64(bitmask, types.int64), generate


def _set_bits(marks: int) -> list[int]:
    return [bit for bit in range(marks.bit_length()) if marks >> bit & 1]


def _sources_when_expanding(marks: int, entries: int) -> list[int | None]:
    """Return, for each entry, the index of its packed value, or None if the entry is pruned."""
    kept = _set_bits(marks)
    return [kept.index(entry) if entry in kept else None for entry in range(entries)]


def _sources_when_compressing(marks: int, entries: int) -> list[int | None]:
    """Return, for each packed value, the entry that it comes from, padded with None."""
    return [*_set_bits(marks), *[None] * entries][:entries]


class _Shuffle(NamedTuple):
    """A table-driven shuffle of one register. It moves `entries` elements, each `units` lanes wide."""

    register: ir.VectorType
    entries: int
    units: int

    @staticmethod
    def of(itemsize: int) -> "_Shuffle":
        register = ir.VectorType(INT32, 8) if HAS_AVX2 and itemsize >= 4 else ir.VectorType(INT8, 16)
        units = itemsize * 8 // register.element.width
        return _Shuffle(register, min(8, register.count // units), units)

    def picks(
        self, builder: Builder, marks: ir.Value, sources: Callable[[int, int], list[int | None]]
    ) -> ir.Value:
        """Look up, for each lane, the lane that it comes from, or -1 if it has none."""
        rows = [
            [
                -1 if one is None else one * self.units + unit
                for one in sources(row, self.entries)
                for unit in range(self.units)
            ]
            for row in range(2**self.entries)
        ]
        rows = [row + [-1] * (self.register.count - len(row)) for row in rows]
        name = f"{sources.__name__}_{self.register.count}_{self.units}"
        return table_row(builder, name, rows, self.register.element, marks)

    def apply(self, builder: Builder, source: ir.Value, picks: ir.Value) -> ir.Value:
        pick = instructions.pick_bytes if self.register.element == INT8 else instructions.pick_words
        return pick(builder, source, picks)

    def steps(
        self, builder: Builder, values: ir.Value, marks: ir.Value
    ) -> Iterator[tuple[int, ir.Value, ir.Value]]:
        """Yield the first entry, marks and values pointer of each shuffle needed for eight entries."""
        for first in range(0, 8, self.entries):
            own = builder.and_(builder.lshr(marks, INT64(first)), INT64(2**self.entries - 1))
            yield first, own, values
            values = builder.gep(values, [builder.ctpop(own)])

    def filled(self, builder: Builder, elements: ir.Value) -> ir.Value:
        """Reinterpret elements as the register's lanes. Bytes fill only half of it, and are repeated."""
        lanes = builder.bitcast(elements, ir.VectorType(self.register.element, self.entries * self.units))
        return joined(builder, [lanes] * (self.register.count // lanes.type.count))

    def elements(self, builder: Builder, register: ir.Value, element: ir.Type) -> ir.Value:
        """Undo `filled`."""
        lanes = lanes_of(builder, register, 0, self.entries * self.units)
        return builder.bitcast(lanes, ir.VectorType(element, self.entries))


def _flags(builder: Builder, marks: ir.Value, count: int) -> ir.Value:
    """Turn the lowest `count` marks into a vector of one-bit flags."""
    return builder.bitcast(builder.trunc(marks, ir.IntType(count)), ir.VectorType(ir.IntType(1), count))


def _expand_eight(
    builder: Builder, values: ir.Value, marks: ir.Value, others: ir.Value, width: int
) -> ir.Value:
    """Emit `expand` for eight entries of `width` bits, without the instructions of AVX-512."""
    element = others.type.element
    if PATH is VectorPath.PORTABLE:
        integers = builder.bitcast(others, ir.VectorType(ir.IntType(width), 8))
        return builder.bitcast(
            instructions.expand_load(builder, values, _flags(builder, marks, 8), integers), others.type
        )
    shuffle, parts = _Shuffle.of(width // 8), []
    for first, own_marks, own_values in shuffle.steps(builder, values, marks):
        picks = shuffle.picks(builder, own_marks, _sources_when_expanding)
        packed = shuffle.filled(
            builder, load_as(builder, ir.VectorType(element, shuffle.entries), own_values)
        )
        background = shuffle.filled(builder, lanes_of(builder, others, first, shuffle.entries))
        pruned = builder.icmp_signed("<", picks, picks.type(None))
        expanded = shuffle.apply(builder, packed, picks)
        gives_zeros_itself = isinstance(others, ir.Constant) and shuffle.register.element == INT8
        if not gives_zeros_itself:
            expanded = builder.select(pruned, background, expanded)
        parts.append(shuffle.elements(builder, expanded, element))
    return joined(builder, parts)


@intrinsic
def expand(
    typing_context: TypingContext, values: NumbaType, marks: NumbaType, others: NumbaType
) -> Intrinsic:
    """Return `others`, a vector of eight, with the next packed values in its marked lanes."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        pointer, marks, background = args
        return _expand_eight(builder, pointer, marks, background, values.dtype.bitwidth)

    return others(values, types.int64, others), generate


@intrinsic
def compress(
    typing_context: TypingContext, vector: NumbaType, marks: NumbaType, values: NumbaType
) -> Intrinsic:
    """Write the marked lanes of a vector of eight to `values`, one after another."""
    width = values.dtype.bitwidth

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        entries, marks, target = args
        if PATH is VectorPath.PORTABLE:
            integers = builder.bitcast(entries, ir.VectorType(ir.IntType(width), 8))
            return instructions.compress_store(builder, integers, target, _flags(builder, marks, 8))
        shuffle = _Shuffle.of(width // 8)
        for first, own_marks, own_values in shuffle.steps(builder, target, marks):
            source = shuffle.filled(builder, lanes_of(builder, entries, first, shuffle.entries))
            packed = shuffle.apply(
                builder, source, shuffle.picks(builder, own_marks, _sources_when_compressing)
            )
            store_at(builder, shuffle.elements(builder, packed, entries.type.element), own_values)

    return types.void(vector, types.int64, values), generate


@intrinsic
def list_bits(typing_context: TypingContext, word: NumbaType, first: NumbaType, out: NumbaType) -> Intrinsic:
    """Write `first` plus the index of each set bit, as 16-bit integers. Up to 32 junk entries may follow."""
    count = 32 if PATH is VectorPath.VBMI2 else 8
    vector = ir.VectorType(INT16, count)

    def set_bits(builder: Builder, marks: ir.Value) -> ir.Value:
        if PATH is VectorPath.VBMI2:
            numbers = vector(list(range(count)))
            return instructions.compress_lanes(builder, numbers, _flags(builder, marks, count))
        rows = [[*_set_bits(row), *[0] * 8][:8] for row in range(256)]
        return table_row(builder, "set_bits", rows, INT16, marks)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        word, first, out = args
        base = splat(builder, vector, builder.trunc(first, INT16))
        for bit in range(0, 64, count):
            marks = builder.and_(builder.lshr(word, INT64(bit)), INT64(2**count - 1))
            store_at(builder, builder.add(set_bits(builder, marks), base), out)
            out, base = builder.gep(out, [builder.ctpop(marks)]), builder.add(base, vector(count))

    return types.void(types.int64, types.int64, out), generate


def step_entries(itemsize: int) -> int:
    """Return how many entries `expand_floats` returns at once, for values of this size."""
    if PATH is VectorPath.VBMI2:
        return 64 // itemsize
    return 16 if HAS_AVX512 else 8


def _lane_order(stored: NumbaType, inputs: NumbaType) -> list[int]:
    """Return which entry of a step each lane holds.

    With VBMI2, bfloat16 is widened most cheaply as the even entries and then the odd ones.
    """
    entries = range(step_entries(stored.bitwidth // 8))
    is_split = PATH is VectorPath.VBMI2 and stored == BFLOAT16 and inputs != BFLOAT16
    return [*entries[::2], *entries[1::2]] if is_split else list(entries)


@intrinsic
def copy_step(
    typing_context: TypingContext, values: NumbaType, source: NumbaType, target: NumbaType
) -> Intrinsic:
    """Copy and convert one step of inputs, in the lane order in which `expand_floats` returns weights."""
    order = _lane_order(values.dtype, target.dtype)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        _, source_ptr, target_ptr = args
        entries = load_as(builder, ir.VectorType(context.get_data_type(source.dtype), len(order)), source_ptr)
        entries = convert(builder, entries, source.dtype, target.dtype)
        store_at(builder, instructions.shuffle(builder, entries, entries, order), target_ptr)

    return types.void(values, source, target), generate


@intrinsic
def lane_of(typing_context: TypingContext, values: NumbaType, entry: NumbaType) -> Intrinsic:
    """Return the lane that holds an entry of a step, when `expand_floats` returns float32."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        _, number = args
        if _lane_order(values.dtype, types.float32)[1] == 1:
            return number
        return builder.or_(
            builder.shl(builder.and_(number, INT64(1)), INT64(4)), builder.lshr(number, INT64(1))
        )

    return types.int64(values, types.int64), generate


@intrinsic
def step_marks(
    typing_context: TypingContext, values: NumbaType, bitmask: NumbaType, step: NumbaType
) -> Intrinsic:
    """Read the marks for one step of `expand_floats` from a bitmask."""
    kind = ir.IntType(step_entries(values.dtype.bitwidth // 8))

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        _, bitmask_ptr, number = args
        place = builder.gep(builder.bitcast(bitmask_ptr, kind.as_pointer()), [number])
        return builder.zext(builder.load(place, align=1), INT64)

    return types.int64(values, bitmask, types.int64), generate


def _expand_bfloat16_by_avx2(builder: Builder, values: ir.Value, marks: ir.Value) -> ir.Value:
    """Expand and widen the values with a single shuffle, which puts two zero bytes below each value."""
    rows = [
        [
            byte
            for one in _sources_when_expanding(row, 8)
            for byte in ([-1] * 4 if one is None else [-1, -1, 2 * one, 2 * one + 1])
        ]
        for row in range(256)
    ]
    packed = joined(builder, [load_as(builder, ir.VectorType(INT8, 16), values)] * 2)
    return instructions.pick_bytes(builder, packed, table_row(builder, "widening", rows, INT8, marks))


def _expand_float32_by_avx2(builder: Builder, values: ir.Value, marks: ir.Value) -> ir.Value:
    """Load the values of four entries into each half of a register, and expand both with a single shuffle.

    This is faster than the permutation of lanes in `expand`, which needs more instructions to write zeros.
    """
    rows = [
        [
            -1 if one is None else 4 * one + byte
            for half in (row & 15, row >> 4)
            for one in _sources_when_expanding(half, 4)
            for byte in range(4)
        ]
        for row in range(256)
    ]
    upper = builder.gep(values, [builder.ctpop(builder.and_(marks, INT64(15)))])
    packed = joined(builder, [load_as(builder, ir.VectorType(INT8, 16), half) for half in (values, upper)])
    return instructions.pick_bytes(builder, packed, table_row(builder, "halves", rows, INT8, marks))


@intrinsic
def expand_floats(
    typing_context: TypingContext, values: NumbaType, marks: NumbaType, inputs: NumbaType
) -> Intrinsic:
    """Return a step's entries, with zeros where pruned, from packed values of 16 or 32 bits.

    The result is float32, or pairs of bfloat16 if the `inputs` that it will multiply are bfloat16.
    """
    stored, width = values.dtype, values.dtype.bitwidth
    count = step_entries(width // 8)
    floats, words = ir.VectorType(ir.FloatType(), count), ir.VectorType(INT32, 16)

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        pointer, marks, _ = args
        elements = ir.VectorType(context.get_data_type(stored), count)
        if PATH is VectorPath.AVX2 and stored == BFLOAT16:
            return builder.bitcast(_expand_bfloat16_by_avx2(builder, pointer, marks), floats)
        if PATH is VectorPath.AVX2 and stored == types.float32:
            return builder.bitcast(_expand_float32_by_avx2(builder, pointer, marks), floats)
        if not HAS_AVX512:
            return convert(
                builder, _expand_eight(builder, pointer, marks, elements(None), width), stored, types.float32
            )
        flags = _flags(builder, marks, count)
        if PATH is VectorPath.AVX512 and width == 16:  # This path expands only 32-bit lanes: widen first.
            wide = builder.bitcast(
                convert(builder, load_as(builder, elements, pointer), stored, types.float32), words
            )
            return builder.bitcast(instructions.expand_lanes(builder, wide, flags), floats)
        zeros = instructions.fresh_zeros(builder, ir.VectorType(ir.IntType(width), count))
        expanded = instructions.expand_load(builder, pointer, flags, zeros)
        if stored != BFLOAT16:
            return convert(builder, builder.bitcast(expanded, elements), stored, types.float32)
        pairs = builder.bitcast(expanded, words)
        return pairs if inputs.dtype == BFLOAT16 else widen_pairs(builder, pairs)

    result = VectorType(PAIRS, count // 2) if inputs.dtype == BFLOAT16 else VectorType(types.float32, count)
    return result(values, types.int64, inputs), generate
