"""The ways to take k entries out of a gradient plus its residual.

None of them waits for the device. Of equal magnitudes the earliest go first, so a run can be repeated.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..backends import Candidates, backend_for

# The threshold aims at twice k, and there is room for twice that. An exact choice among so few costs little,
# and forgives a rough threshold: with 32 samples above it, it misses on either side about once in 1,000.
_OVERSHOOT, _ROOM = 2, 4
_SAMPLES_ABOVE = 32
_MOST_CORRECTION = 4
# The place in `Candidates.counts` that counts the entries that were inf or NaN.
_NOT_FINITE = 2


class Feedback(NamedTuple):
    """The state of error feedback, which a selection updates in place. All but `residual` are scalars.

    Attributes:
        residual: becomes `residual * keep + gradient * gain`, less what is selected.
        keep: 1, or 0 to drop the old residual.
        gain: the inverse of the loss scale.
        correction: multiplies the number of candidates that the next threshold aims at.
    """

    residual: torch.Tensor
    keep: torch.Tensor
    gain: torch.Tensor
    correction: torch.Tensor


class Selection(NamedTuple):
    """The k entries that were taken.

    Attributes:
        values: their values. If fewer than k were found, the rest are zero.
        indices: their positions in the gradient.
        overflowed: whether the gradient held inf or NaN.
    """

    values: torch.Tensor
    indices: torch.Tensor
    overflowed: torch.Tensor


def by_threshold(gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator) -> Selection:
    """Take the k largest entries in one pass, without sorting the gradient.

    A sample gives a threshold that about 2k entries reach. The pass copies those out, and the k largest of
    them are taken. If too few or too many reached it, the next call's threshold is corrected.
    """
    residual, keep, gain, correction = feedback
    stride = max(1, _OVERSHOOT * k // _SAMPLES_ABOVE)
    sample = _stratified_sample(len(residual) // stride, len(residual), generator)
    old, new = residual.gather(0, sample), gradient.gather(0, sample).to(residual.dtype)
    magnitudes = (old * keep + new * gain).nan_to_num_(0, 0, 0).abs_()
    samples_above = _OVERSHOOT * k / stride
    largest = magnitudes.topk(min(len(magnitudes), round(samples_above * _MOST_CORRECTION))).values
    if len(largest) == len(magnitudes):  # At a high density, entries below every sample may be wanted.
        largest = torch.cat([largest, largest.new_zeros(1)])
    place = (correction * samples_above).long().clamp_(1, len(largest)).view(1) - 1
    threshold = largest.index_select(0, place)[0]

    room = min(len(residual), _ROOM * k)
    indices = residual.new_zeros(room + k, dtype=torch.int64)
    found = Candidates(residual.new_zeros(room + k), indices, indices.new_zeros(3), tie_slots=k)
    backend_for(residual.device).threshold_select(
        gradient, residual, torch.stack([keep, gain, threshold]), found
    )

    above, tied, not_finite = found.counts
    too_few, too_many = (above + tied < k) & (threshold > 0), above > room
    corrected = torch.where(too_few, correction * 2, torch.where(too_many, correction / 2, correction**0.7))
    correction.copy_(corrected.clamp_(1 / _MOST_CORRECTION, _MOST_CORRECTION))
    best = _largest(found.values.abs(), k)  # Equal magnitudes lie in the order of their indices.
    return _take(residual, found.values.gather(0, best), found.indices.gather(0, best), not_finite > 0)


def by_exact_top_k(
    gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator
) -> Selection:
    """Take the k largest entries with `torch.topk`."""
    overflowed, residual = _accumulate(gradient, feedback), feedback.residual
    indices = _largest(residual.abs(), k)
    return _take(residual, residual[indices], indices, overflowed)


def at_random(gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator) -> Selection:
    """Take k random entries, spread evenly over the gradient."""
    overflowed, residual = _accumulate(gradient, feedback), feedback.residual
    indices = _stratified_sample(k, len(residual), generator)
    return _take(residual, residual[indices], indices, overflowed)


METHODS: dict[str, Callable[[torch.Tensor, Feedback, int, torch.Generator], Selection]] = {
    "threshold": by_threshold,
    "exact": by_exact_top_k,
    "random": at_random,
}


def _accumulate(gradient: torch.Tensor, feedback: Feedback) -> torch.Tensor:
    """Add the gradient to the residual, and return whether it held inf or NaN.

    This is the pass of `by_threshold`, with a threshold that nothing reaches.
    """
    residual, keep, gain, _ = feedback
    counts = residual.new_zeros(3, dtype=torch.int64)
    found = Candidates(residual.new_zeros(2), counts.new_zeros(2), counts, tie_slots=1)
    factors = torch.stack([keep, gain, torch.full_like(keep, torch.finfo(keep.dtype).max)])
    backend_for(residual.device).threshold_select(gradient, residual, factors, found)
    return counts[_NOT_FINITE] > 0


def _largest(magnitudes: torch.Tensor, k: int) -> torch.Tensor:
    """Return the positions of the k largest, ascending. `torch.topk` alone may take any of the ties."""
    least = magnitudes.topk(k, sorted=False).values.min()
    above, tied = magnitudes > least, magnitudes == least
    chosen = above | (tied & (tied.cumsum(0) <= k - above.sum()))
    return chosen.nonzero_static(size=k, fill_value=0).view(-1)


def _stratified_sample(count: int, length: int, generator: torch.Generator) -> torch.Tensor:
    """Return a random position in each of `count` near-equal runs. They are distinct, without a sort."""
    width, longer = divmod(length, count)
    runs = torch.arange(count, device=generator.device)
    fractions = torch.rand(count, generator=generator, device=generator.device)
    widths = width + (runs < longer)
    return runs * width + runs.clamp(max=longer) + torch.minimum((fractions * widths).long(), widths - 1)


def _take(
    residual: torch.Tensor, values: torch.Tensor, indices: torch.Tensor, overflowed: torch.Tensor
) -> Selection:
    """Subtract the chosen entries from the residual, and return them."""
    residual.scatter_add_(0, indices, -values)  # A fill would clear entry 0, where unused places point.
    return Selection(values, indices, overflowed)
