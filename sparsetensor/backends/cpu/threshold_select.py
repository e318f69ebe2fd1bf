"""Error feedback and threshold selection in one pass, for top-k gradient compression.

A branch-free loop updates a run of entries, and sets a bit for each one that reaches the threshold. Each
thread fills its own output slots, which are then concatenated in order. So if there are too few slots, the
entries with the lowest indices get them.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from ..interface import Candidates
from .compiling import KernelBody, vectorised_kernel
from .launch import launch, thread_count
from .memory import pointer, prefetch, read_fields, shift

# The number of entries in a run, which is one for each bit of an int64.
_RUN = 64
# The prefetch distance, in entries.
_AHEAD = 1024


class _Arguments(NamedTuple):
    gradient_at: int
    residual_at: int
    factors_at: int
    values_at: int
    indices_at: int
    counts_at: int
    length: int
    # Of each thread's `slots`, those from `boundary` on are for entries equal to the threshold.
    boundary: int
    slots: int


@vectorised_kernel
def _threshold_select(real: type) -> KernelBody:
    """`residual = residual * keep + gradient * gain`, and copy out the entries that reach the threshold.

    `gradient` and `residual` have the shape (length,) and the type `real`. Each thread handles a range of
    entries, and fills its own row of the outputs. `values` and `indices` have the shape (threads, slots), and
    `counts` (threads, 3). `Candidates` describes their contents.
    """
    largest, zero = np.finfo(real).max, real(0)

    def run(arguments_at: int, part: int, parts: int) -> None:
        arguments = read_fields(arguments_at, _Arguments)
        length, boundary, slots = arguments.length, arguments.boundary, arguments.slots
        gradient, residual = pointer(arguments.gradient_at, real), pointer(arguments.residual_at, real)
        factors = pointer(arguments.factors_at, real)
        values = shift(pointer(arguments.values_at, real), part * slots)
        indices = shift(pointer(arguments.indices_at, np.int64), part * slots)
        keep, gain, threshold = factors[0], factors[1], factors[2]
        just_above = np.nextafter(threshold, largest)
        cutoff = threshold if threshold > zero else just_above
        above = tied = nonfinite = 0
        runs = (length + _RUN - 1) // _RUN
        for first in range(runs * part // parts * _RUN, runs * (part + 1) // parts * _RUN, _RUN):
            for line in range(0, _RUN, 16):
                prefetch(gradient, first + _AHEAD + line)
                prefetch(residual, first + _AHEAD + line)
            hits = np.int64(0)
            for offset in range(min(_RUN, length - first)):  # LLVM vectorises this loop.
                old = residual[first + offset] * keep
                total = old + gradient[first + offset] * gain
                is_finite = abs(total) <= largest
                residual[first + offset] = total = total if is_finite else old
                hits |= np.int64(abs(total) >= cutoff) << offset
                nonfinite += not is_finite
            while hits:
                position = first + trailing_zeros(hits)
                hits &= hits - 1
                if abs(residual[position]) > threshold:
                    slot, end, above = above, boundary, above + 1
                else:
                    slot, end, tied = boundary + tied, slots, tied + 1
                    cutoff = cutoff if slot < end else just_above
                if slot < end:
                    values[slot], indices[slot] = residual[position], position
        counts = shift(pointer(arguments.counts_at, np.int64), 3 * part)
        counts[0], counts[1], counts[2] = above, tied, nonfinite

    return run


def threshold_select(
    gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
) -> None:
    gradient = gradient.to(residual.dtype)
    threads = thread_count(len(residual))
    slots, boundary = len(found.values), len(found.values) - found.tie_slots
    values, indices = found.values.new_empty(threads, slots), found.indices.new_empty(threads, slots)
    counts = found.counts.new_empty(threads, 3)
    arguments = _Arguments(
        gradient_at=gradient.data_ptr(),
        residual_at=residual.data_ptr(),
        factors_at=factors.data_ptr(),
        values_at=values.data_ptr(),
        indices_at=indices.data_ptr(),
        counts_at=counts.data_ptr(),
        length=residual.numel(),
        boundary=boundary,
        slots=slots,
    )
    compiled = _threshold_select(np.float64 if residual.dtype == torch.float64 else np.float32)
    launch(compiled, arguments, threads=threads)
    found.counts.copy_(counts.sum(0))
    for kind, (first, end) in enumerate([(0, boundary), (boundary, slots)]):
        filled = first
        for thread, count in enumerate(counts[:, kind].tolist()):
            count = min(count, end - filled)
            found.values[filled : filled + count] = values[thread, first : first + count]
            found.indices[filled : filled + count] = indices[thread, first : first + count]
            filled += count
