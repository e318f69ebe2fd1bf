"""Error feedback and threshold selection in one pass. The earliest entries get the slots."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from ..interface import Candidates
from .instructions import splat
from .launch import Part, kernel, launch, thread_count
from .memory import integers, pointer, prefetch, shift

# Entries a turn. Numba's own code for such a loop was scalar, and took twice as long as the memory does.
_RUN = 32
_AHEAD = 1024


@intrinsic(prefer_literal=True)
def _update(
    typing_context: Any, count: Any, gradient: Any, residual: Any, keep: Any, gain: Any, bar: Any
) -> Any:
    """For a constant `count` of entries: a bit for each that reaches the bar, and how many are flawed."""
    result, real = types.UniTuple(types.int64, 2), residual.dtype

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, word = ir.VectorType(args[3].type, count.literal_value), ir.IntType(64)
        source, target = (builder.bitcast(start, vector.as_pointer()) for start in args[1:3])
        keep, gain, bar, infinity = (splat(builder, vector, x) for x in (*args[3:], vector.element(np.inf)))
        name = f"llvm.fabs.v{vector.count}f{real.bitwidth}"
        size = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector]), name)

        def as_bits(truths: ir.Value) -> ir.Value:
            return builder.zext(builder.bitcast(truths, ir.IntType(vector.count)), word)

        old = builder.fmul(builder.load(target, align=1), keep)
        total = builder.fadd(old, builder.fmul(builder.load(source, align=1), gain))
        flawed = builder.fcmp_unordered(">=", builder.call(size, [total]), infinity)
        total = builder.select(flawed, old, total)
        builder.store(total, target, align=1)
        hits = builder.fcmp_ordered(">=", builder.call(size, [total]), bar)
        return context.make_tuple(builder, result, [as_bits(hits), builder.ctpop(as_bits(flawed))])

    return result(count, gradient, residual, real, real, real), generate


@kernel
def _threshold_select(real: type) -> Part:
    largest, zero = np.finfo(real).max, real(0)

    def run(arguments_at: int, part: int, parts: int) -> None:
        gradient_at, residual_at, factors_at, values_at, indices_at, counts_at, length, boundary, slots = (
            integers(arguments_at, 9)
        )
        gradient, residual, factors = (
            pointer(gradient_at, real),
            pointer(residual_at, real),
            pointer(factors_at, real),
        )
        values = shift(pointer(values_at, real), part * slots)
        indices = shift(pointer(indices_at, np.int64), part * slots)
        keep, gain, threshold = factors[0], factors[1], factors[2]
        beyond = np.nextafter(threshold, largest)
        bar = threshold if threshold > zero else beyond
        above = tied = flawed = 0
        runs = (length + _RUN - 1) // _RUN
        for first in range(runs * part // parts * _RUN, runs * (part + 1) // parts * _RUN, _RUN):
            for line in range(0, _RUN, 16):
                prefetch(gradient, first + _AHEAD + line)
                prefetch(residual, first + _AHEAD + line)
            if first + _RUN <= length:
                hits, flaws = _update(_RUN, shift(gradient, first), shift(residual, first), keep, gain, bar)
            else:
                hits = flaws = 0
                for last in range(first, length):
                    hit, flaw = _update(1, shift(gradient, last), shift(residual, last), keep, gain, bar)
                    hits, flaws = hits | hit << (last - first), flaws + flaw
            flawed += flaws
            while hits:
                position = first + trailing_zeros(hits)
                hits &= hits - 1
                if abs(residual[position]) > threshold:
                    slot, end, above = above, boundary, above + 1
                else:
                    slot, end, tied = boundary + tied, slots, tied + 1
                    bar = bar if slot < end else beyond
                if slot < end:
                    values[slot], indices[slot] = residual[position], position
        counts = shift(pointer(counts_at, np.int64), 3 * part)
        counts[0], counts[1], counts[2] = above, tied, flawed

    return run


def threshold_select(
    gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
) -> None:
    gradient, threads = gradient.to(residual.dtype), thread_count(len(residual))
    slots, boundary = len(found.values), len(found.values) - found.tie_slots
    values, indices = found.values.new_empty(threads, slots), found.indices.new_empty(threads, slots)
    counts = found.counts.new_empty(threads, 3)
    addresses = (t.data_ptr() for t in (gradient, residual, factors, values, indices, counts))
    compiled = _threshold_select(np.float64 if residual.dtype == torch.float64 else np.float32)
    launch(compiled, threads, *addresses, len(residual), boundary, slots)
    found.counts.copy_(counts.sum(0))
    for kind, (first, end) in enumerate([(0, boundary), (boundary, slots)]):
        filled = first
        for thread, count in enumerate(counts[:, kind].tolist()):
            count = min(count, end - filled)
            found.values[filled : filled + count] = values[thread, first : first + count]
            found.indices[filled : filled + count] = indices[thread, first : first + count]
            filled += count
