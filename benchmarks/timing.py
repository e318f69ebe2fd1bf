"""Timing variants of one job against each other: warmed up, taking turns, with medians and spread."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# A call that is timed. What it returns is dropped.
Timed = Callable[[], object]


class Timing(NamedTuple):
    """The seconds that a call took, as one sample for each round."""

    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    def over(self, other: "Timing") -> float:
        """Divide this time by the other round by round, so that slow spells cancel, and return the median."""
        return statistics.median(ours / theirs for ours, theirs in zip(self.samples, other.samples))


def _seconds_a_call(function: Timed, calls: int) -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def compare(
    variants: Mapping[str, Timed], *, rounds: int = 9, turn_seconds: float = 0.02
) -> dict[str, Timing]:
    """Time each variant once a round. Its turn is one call, or as many calls as fill `turn_seconds`."""
    calls = {}
    for name, function in variants.items():
        function()  # Compiles, and makes any state.
        calls[name] = max(1, round(turn_seconds / _seconds_a_call(function, calls=1)))
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, function in variants.items():
            samples[name].append(_seconds_a_call(function, calls[name]))
    return {name: Timing(seconds) for name, seconds in samples.items()}


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def take_half_the_cores() -> None:
    """Limit torch's threads so that two ranks share the machine evenly."""
    torch.set_num_threads(max(1, usable_cores() // 2))
