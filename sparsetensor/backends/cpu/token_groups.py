"""Vectors that hold a group of tokens: for each token, the float32 lanes of one step along a row.

The code goes token by token, so that only one token's inputs are in registers at a time.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .instructions import (
    INT32,
    INT64,
    Builder,
    dot_pairs,
    joined,
    lanes_of,
    load_as,
    multiply_add,
    splat,
    store_at,
)
from .vectors import PAIRS, VectorType


@intrinsic(prefer_literal=True)
def zero_floats(typing_context: Any, lanes: Any) -> Any:
    result = VectorType(types.float32, lanes.literal_value)
    return result(lanes), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def add_repeated(typing_context: Any, totals: Any, weights: Any, inputs: Any) -> Any:
    """For tuples with a member for each row: add its weights times each token's inputs to its totals."""
    lanes, in_pairs = weights.dtype.width, weights.dtype.element == PAIRS
    add_product = dot_pairs if in_pairs else multiply_add

    def generate(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        rows = list(zip(*(cgutils.unpack_tuple(builder, arg) for arg in args[:2])))
        by_token = []
        for first in range(0, totals.dtype.width, lanes):
            own = load_as(builder, rows[0][1].type, builder.gep(args[2], [INT64(first << in_pairs)]))
            by_token.append(
                [
                    add_product(builder, row, own, lanes_of(builder, total, first, lanes))
                    for total, row in rows
                ]
            )
        return context.make_tuple(builder, totals, [joined(builder, parts) for parts in zip(*by_token)])

    return totals(totals, weights, inputs), generate


@intrinsic
def add_repeated_at(typing_context: Any, totals: Any, weights: Any, scales: Any) -> Any:
    """For tuples with a member for each row: add all rows' weights times their scales to totals in memory."""
    entries = weights.dtype.width

    def generate(context: Any, builder: Builder, signature: Any, args: Any) -> None:
        rows = list(zip(*(cgutils.unpack_tuple(builder, arg) for arg in args[1:])))
        for first in range(0, scales.dtype.width, entries):
            place = builder.gep(args[0], [INT64(first)])
            total = load_as(builder, rows[0][0].type, place)
            for row, scale in rows:
                total = multiply_add(builder, row, lanes_of(builder, scale, first, entries), total)
            store_at(builder, total, place)

    return types.void(totals, weights, scales), generate


@intrinsic(prefer_literal=True)
def splat_each(typing_context: Any, like: Any, entries: Any, each: Any) -> Any:
    """Each token's float from memory, over a constant number of lanes."""
    step = ir.VectorType(ir.FloatType(), entries.literal_value)

    def generate(context: Any, builder: Builder, signature: Any, args: Any) -> ir.Value:
        floats = (
            builder.load(builder.gep(args[2], [INT64(token)])) for token in range(like.width // step.count)
        )
        return joined(builder, [splat(builder, step, one) for one in floats])

    return like(like, entries, each), generate


@intrinsic(prefer_literal=True)
def sum_each(typing_context: Any, totals: Any, entries: Any, out: Any) -> Any:
    """Write the sum of each token's lanes, of which it has a constant number."""
    count = entries.literal_value

    def generate(context: Any, builder: Builder, signature: Any, args: Any) -> None:
        for token in range(totals.width // count):
            sums = lanes_of(builder, args[0], token * count, count)
            while half := sums.type.count // 2:
                sums = builder.fadd(lanes_of(builder, sums, 0, half), lanes_of(builder, sums, half, half))
            builder.store(builder.extract_element(sums, INT32(0)), builder.gep(args[2], [INT64(token)]))

    return types.void(totals, entries, out), generate
