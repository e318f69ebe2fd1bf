"""Error feedback and threshold selection in one pass. The earliest entries get the slots."""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from ..interface import Candidates
from .launch import Part, helper, kernel, launch, thread_count
from .memory import Pointer, integers, pointer, prefetch, shift

# Entries whose hits fit one integer. The loop over them has no branch, so it is vectorised.
_RUN = 32
_AHEAD = 1024


@helper
def _update(
    gradient: Pointer, residual: Pointer, length: int, keep: float, gain: float, bar: float, largest: float
) -> tuple[np.uint32, np.uint32]:
    """A bit for each entry that reaches the bar, and the number that were not finite."""
    hits, flawed = np.uint32(0), np.uint32(0)
    for lane in range(length):
        old = residual[lane] * keep
        total = old + gradient[lane] * gain
        finite = abs(total) <= largest
        total = total if finite else old
        residual[lane] = total
        hits = np.uint32(hits | np.uint32(np.uint32(abs(total) >= bar) << np.uint32(lane)))
        flawed = np.uint32(flawed + np.uint32(not finite))
    return hits, flawed


@kernel
def _sift(real: type) -> Part:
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
            source, target = shift(gradient, first), shift(residual, first)
            hits, flaws = _update(source, target, min(_RUN, length - first), keep, gain, bar, largest)
            flawed += flaws
            while hits:
                position = first + np.int64(trailing_zeros(hits))
                hits = np.uint32(hits & np.uint32(hits - np.uint32(1)))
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


def sift(gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates) -> None:
    gradient, threads = gradient.to(residual.dtype), thread_count(len(residual))
    slots, boundary = len(found.values), len(found.values) - found.tie_slots
    values, indices = found.values.new_empty(threads, slots), found.indices.new_empty(threads, slots)
    counts = found.counts.new_empty(threads, 3)
    addresses = (t.data_ptr() for t in (gradient, residual, factors, values, indices, counts))
    compiled = _sift(np.float64 if residual.dtype == torch.float64 else np.float32)
    launch(compiled, threads, *addresses, len(residual), boundary, slots)
    found.counts.copy_(counts.sum(0))
    for kind, (first, end) in enumerate([(0, boundary), (boundary, slots)]):
        filled = first
        for thread, count in enumerate(counts[:, kind].tolist()):
            count = min(count, end - filled)
            found.values[filled : filled + count] = values[thread, first : first + count]
            found.indices[filled : filled + count] = indices[thread, first : first + count]
            filled += count
