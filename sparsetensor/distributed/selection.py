"""The methods by which top-k selects k entries from a gradient plus its residual.

No method waits for the device: buffers have fixed sizes, and counts stay on the device. Among equal
magnitudes the lowest index wins, so a run is reproducible.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..backends import Candidates, backend_for

# The threshold is chosen so that about 2k entries reach it, and the buffer has room for 4k. An exact top-k
# over so few candidates is cheap, and it tolerates a rough threshold. With 32 samples above the threshold,
# there are too few or too many candidates about once in 1,000 calls.
_OVERSHOOT, _ROOM = 2, 4
_SAMPLES_ABOVE = 32
_MAX_CORRECTION = 4
# The index in `Candidates.counts` of the number of entries that were inf or NaN.
_NOT_FINITE = 2


class Feedback(NamedTuple):
    """The state of error feedback, which a selection updates in place. All but `residual` are scalars.

    Attributes:
        residual: becomes `residual * keep + gradient * gain`, minus the selected entries.
        keep: 1, or 0 to drop the old residual.
        gain: the inverse of the loss scale.
        correction: multiplies the number of candidates that the next threshold aims at.
    """

    residual: torch.Tensor
    keep: torch.Tensor
    gain: torch.Tensor
    correction: torch.Tensor


class Selection(NamedTuple):
    """The k entries that were selected.

    Attributes:
        values: their values. If fewer than k were found, the rest are zero.
        indices: their positions in the gradient.
        overflowed: whether the gradient held inf or NaN.
    """

    values: torch.Tensor
    indices: torch.Tensor
    overflowed: torch.Tensor


def by_threshold(gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator) -> Selection:
    """Select the k largest entries in one pass, without sorting the gradient.

    1. A stratified sample of residual plus gradient, of about `16 / density` entries, gives a threshold that
       about 2k entries should reach.
    2. One fused pass updates the residual, and copies the entries above the threshold into a buffer of 4k
       slots, in the order of their indices. Entries equal to the threshold have k separate slots, so that a
       constant gradient cannot crowd out a larger entry.
    3. The k largest of these candidates are selected. The result equals exact top-k whenever step 2 found
       between k and 4k candidates.
    4. Too few candidates double `feedback.correction` for the next call, and too many halve it. Otherwise it
       moves back toward 1.
    """
    residual, keep, gain, correction = feedback
    stride = max(1, _OVERSHOOT * k // _SAMPLES_ABOVE)
    sample = _stratified_sample(len(residual) // stride, len(residual), generator)
    old, new = residual.gather(0, sample), gradient.gather(0, sample).to(residual.dtype)
    magnitudes = (old * keep + new * gain).nan_to_num_(0, 0, 0).abs_()
    samples_above = _OVERSHOOT * k / stride
    largest = magnitudes.topk(min(len(magnitudes), round(samples_above * _MAX_CORRECTION))).values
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
    correction.copy_(corrected.clamp_(1 / _MAX_CORRECTION, _MAX_CORRECTION))
    best = _largest(found.values.abs(), k)  # Candidates of equal magnitude are in the order of their indices.
    return _take(residual, found.values.gather(0, best), found.indices.gather(0, best), not_finite > 0)


def by_exact_top_k(
    gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator
) -> Selection:
    """Select the k largest entries with `torch.topk`."""
    overflowed, residual = _accumulate(gradient, feedback), feedback.residual
    indices = _largest(residual.abs(), k)
    return _take(residual, residual[indices], indices, overflowed)


def at_random(gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator) -> Selection:
    """Select k random entries, spread evenly over the gradient."""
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
    """Return the positions of the k largest, ascending. Unlike `torch.topk`, break ties by position."""
    least = magnitudes.topk(k, sorted=False).values.min()
    above, tied = magnitudes > least, magnitudes == least
    chosen = above | (tied & (tied.cumsum(0) <= k - above.sum()))
    return chosen.nonzero_static(size=k, fill_value=0).view(-1)


def _stratified_sample(count: int, length: int, generator: torch.Generator) -> torch.Tensor:
    """Return one random position from each of `count` near-equal ranges, so that all are distinct."""
    width, longer = divmod(length, count)
    runs = torch.arange(count, device=generator.device)
    fractions = torch.rand(count, generator=generator, device=generator.device)
    widths = width + (runs < longer)
    return runs * width + runs.clamp(max=longer) + torch.minimum((fractions * widths).long(), widths - 1)


def _take(
    residual: torch.Tensor, values: torch.Tensor, indices: torch.Tensor, overflowed: torch.Tensor
) -> Selection:
    """Subtract the chosen entries from the residual, and return them."""
    # Filling with zeros would also clear entry 0, to which unused slots point.
    residual.scatter_add_(0, indices, -values)
    return Selection(values, indices, overflowed)
