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
# The index in `Candidates.counts` of the number of entries that were inf or NaN.
_NOT_FINITE = 2


class Feedback(NamedTuple):
    """The residual, which a selection updates in place, and the two scalars by which it is updated.

    Attributes:
        residual: becomes `residual * keep + gradient * gain`, minus the selected entries.
        keep: 1, or 0 to drop the old residual.
        gain: the inverse of the loss scale.
    """

    residual: torch.Tensor
    keep: torch.Tensor
    gain: torch.Tensor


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
       between k and 4k candidates. Otherwise, the entries that were missed stay in the residual.
    """
    residual, keep, gain = feedback
    stride = max(1, _OVERSHOOT * k // _SAMPLES_ABOVE)
    sample = _stratified_sample(len(residual) // stride, len(residual), generator)
    old, new = residual.gather(0, sample), gradient.gather(0, sample).to(residual.dtype)
    magnitudes = (old * keep + new * gain).nan_to_num_(0, 0, 0).abs_()
    samples_above = _OVERSHOOT * k // stride
    if samples_above <= len(magnitudes):
        threshold = magnitudes.topk(samples_above).values[-1]
    else:  # At a high density, entries below every sample are wanted.
        threshold = magnitudes.new_zeros(())

    room = min(len(residual), _ROOM * k)
    indices = residual.new_zeros(room + k, dtype=torch.int64)
    found = Candidates(residual.new_zeros(room + k), indices, indices.new_zeros(3), tie_slots=k)
    backend_for(residual.device).threshold_select(
        gradient, residual, torch.stack([keep, gain, threshold]), found
    )

    overflowed = found.counts[_NOT_FINITE] > 0
    best = _largest(found.values.abs(), k)  # Candidates of equal magnitude are in the order of their indices.
    return _take(residual, found.values.gather(0, best), found.indices.gather(0, best), overflowed)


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
    residual, keep, gain = feedback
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
