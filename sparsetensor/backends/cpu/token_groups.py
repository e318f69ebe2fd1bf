"""Vector operations for `few_token_kernels.py`, on vectors that hold a group of tokens.

For each token, such a vector has the float32 lanes of one step along a row. The generated code handles one
token after another, so that only one token's inputs are in registers at a time.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .bitmasks import step_entries
from .instructions import INT32, INT64, dot_pairs, joined, lanes_of, load_as, multiply_add, splat, store_at
from .numba_types import Builder, Context, Intrinsic, NumbaType, Signature, TypingContext, Values
from .vectors import PAIRS, VectorType


@intrinsic(prefer_literal=True)
def zero_floats(typing_context: TypingContext, lanes: NumbaType) -> Intrinsic:
    """Return a vector of a constant number of float32 zeros."""
    result = VectorType(types.float32, lanes.literal_value)
    return result(lanes), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def add_products(
    typing_context: TypingContext, totals: NumbaType, weights: NumbaType, inputs: NumbaType
) -> Intrinsic:
    """Return `totals[r][t] + weights[r] * inputs[t]`, for each row r and token t.

    `totals` and `weights` are tuples with a vector for each row. `inputs` points to a step of each token.
    """
    lanes, in_pairs = weights.dtype.width, weights.dtype.element == PAIRS
    add_product = dot_pairs if in_pairs else multiply_add

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        all_totals, all_weights, inputs_ptr = args
        rows = list(zip(*(cgutils.unpack_tuple(builder, one) for one in (all_totals, all_weights))))
        step = context.get_value_type(weights.dtype)
        by_token = []
        for first in range(0, totals.dtype.width, lanes):
            own = load_as(builder, step, builder.gep(inputs_ptr, [INT64(first << in_pairs)]))
            by_token.append(
                [
                    add_product(builder, row, own, lanes_of(builder, total, first, lanes))
                    for total, row in rows
                ]
            )
        return context.make_tuple(builder, totals, [joined(builder, parts) for parts in zip(*by_token)])

    return totals(totals, weights, inputs), generate


@intrinsic
def add_scaled_rows_at(
    typing_context: TypingContext, totals: NumbaType, weights: NumbaType, scales: NumbaType
) -> Intrinsic:
    """Do `totals[t] += sum(weights[r] * scales[r][t] for r)` in memory, for each token t.

    `weights` and `scales` are tuples with a vector for each row r.
    """
    entries = weights.dtype.width

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        totals_ptr, all_weights, all_scales = args
        rows = list(zip(*(cgutils.unpack_tuple(builder, one) for one in (all_weights, all_scales))))
        for first in range(0, scales.dtype.width, entries):
            place = builder.gep(totals_ptr, [INT64(first)])
            total = load_as(builder, context.get_value_type(weights.dtype), place)
            for row, scale in rows:
                total = multiply_add(builder, row, lanes_of(builder, scale, first, entries), total)
            store_at(builder, total, place)

    return types.void(totals, weights, scales), generate


@intrinsic
def splat_each(
    typing_context: TypingContext, like: NumbaType, values: NumbaType, each: NumbaType
) -> Intrinsic:
    """Load one float per token, and broadcast it over that token's lanes, for a step of such values."""
    step = ir.VectorType(ir.FloatType(), step_entries(values.dtype.bitwidth // 8))

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        _, _, each_ptr = args
        floats = (
            builder.load(builder.gep(each_ptr, [INT64(token)])) for token in range(like.width // step.count)
        )
        return joined(builder, [splat(builder, step, one) for one in floats])

    return like(like, values, each), generate


@intrinsic(prefer_literal=True)
def sum_each(
    typing_context: TypingContext, totals: NumbaType, entries: NumbaType, out: NumbaType
) -> Intrinsic:
    """Write the sum of each token's `entries` lanes to `out`. `entries` must be a constant."""
    count = entries.literal_value

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        vector, _, out_ptr = args
        for token in range(totals.width // count):
            sums = lanes_of(builder, vector, token * count, count)
            while half := sums.type.count // 2:
                sums = builder.fadd(lanes_of(builder, sums, 0, half), lanes_of(builder, sums, half, half))
            builder.store(builder.extract_element(sums, INT32(0)), builder.gep(out_ptr, [INT64(token)]))

    return types.void(totals, entries, out), generate
