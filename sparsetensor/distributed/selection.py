"""Taking k entries out of a gradient plus its residual. No way waits for the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..backends import Candidates, backend_for

# The threshold aims at twice k, and there is room for twice that. An exact choice among so few costs little,
# and forgives a rough threshold: with 32 samples above it, it misses on either side about once in 1,000.
_OVERSHOOT, _ROOM = 2, 4
_SAMPLES_ABOVE = 32
_MOST_CORRECTION = 4


class Feedback(NamedTuple):
    """`residual` becomes `residual * keep + gradient * gain`, less what is taken. The rest are scalars.

    `aim` multiplies the number of candidates that the next threshold aims at.
    """

    residual: torch.Tensor
    keep: torch.Tensor
    gain: torch.Tensor
    aim: torch.Tensor


class Taken(NamedTuple):
    """k slots. One that nothing filled has the value zero. `flawed`: the gradient held inf or NaN."""

    values: torch.Tensor
    indices: torch.Tensor
    flawed: torch.Tensor


def by_threshold(gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator) -> Taken:
    residual, keep, gain, aim = feedback
    stride = max(1, _OVERSHOOT * k // _SAMPLES_ABOVE)
    probes = _one_from_each(len(residual) // stride, len(residual), generator)
    old, new = residual.gather(0, probes), gradient.gather(0, probes).to(residual.dtype)
    sizes = (old * keep + new * gain).nan_to_num_(0, 0, 0).abs_()
    rank = _OVERSHOOT * k / stride
    ladder = sizes.topk(min(len(sizes), round(rank * _MOST_CORRECTION))).values
    if len(ladder) == len(sizes):  # At a high density, entries below every sample may be wanted.
        ladder = torch.cat([ladder, ladder.new_zeros(1)])
    threshold = ladder.index_select(0, (aim * rank).long().clamp_(1, len(ladder)).view(1) - 1)[0]

    room = min(len(residual), _ROOM * k)
    indices = probes.new_zeros(room + k)
    found = Candidates(residual.new_zeros(room + k), indices, indices.new_zeros(3), tie_slots=k)
    backend_for(residual.device).threshold_select(
        gradient, residual, torch.stack([keep, gain, threshold]), found
    )

    above, tied, flawed = found.counts
    too_few, too_many = (above + tied < k) & (threshold > 0), above > room
    corrected = torch.where(too_few, aim * 2, torch.where(too_many, aim / 2, aim**0.7))
    aim.copy_(corrected.clamp_(1 / _MOST_CORRECTION, _MOST_CORRECTION))
    best = found.values.abs().topk(k, sorted=False).indices
    return _take(residual, found.values.gather(0, best), found.indices.gather(0, best), flawed > 0)


def exactly(gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator) -> Taken:
    flawed, residual = _feed(gradient, feedback), feedback.residual
    indices = residual.abs().topk(k, sorted=False).indices
    return _take(residual, residual[indices], indices, flawed)


def at_random(gradient: torch.Tensor, feedback: Feedback, k: int, generator: torch.Generator) -> Taken:
    flawed, residual = _feed(gradient, feedback), feedback.residual
    indices = _one_from_each(k, len(residual), generator)
    return _take(residual, residual[indices], indices, flawed)


METHODS: dict[str, Callable[[torch.Tensor, Feedback, int, torch.Generator], Taken]] = {
    "threshold": by_threshold,
    "exact": exactly,
    "random": at_random,
}


def _feed(gradient: torch.Tensor, feedback: Feedback) -> torch.Tensor:
    """The same pass, with a threshold that nothing reaches."""
    residual, keep, gain, _ = feedback
    counts = residual.new_zeros(3, dtype=torch.int64)
    found = Candidates(residual.new_zeros(2), counts.new_zeros(2), counts, tie_slots=1)
    factors = torch.stack([keep, gain, torch.full_like(keep, torch.finfo(keep.dtype).max)])
    backend_for(residual.device).threshold_select(gradient, residual, factors, found)
    return counts[2] > 0


def _one_from_each(count: int, length: int, generator: torch.Generator) -> torch.Tensor:
    """A random position in each of `count` near-equal runs. Distinct, and with no sort."""
    width, longer = divmod(length, count)
    runs = torch.arange(count, device=generator.device)
    fractions = torch.rand(count, generator=generator, device=generator.device)
    widths = width + (runs < longer)
    return runs * width + runs.clamp(max=longer) + torch.minimum((fractions * widths).long(), widths - 1)


def _take(residual: torch.Tensor, values: torch.Tensor, indices: torch.Tensor, flawed: torch.Tensor) -> Taken:
    residual.scatter_add_(0, indices, -values)  # Not a fill: empty slots all point to entry 0.
    return Taken(values, indices, flawed)
