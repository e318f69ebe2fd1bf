"""Timing peers against each other: warmed up, taking turns, with medians and spread."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Timing(NamedTuple):
    """Seconds a call, one sample a round."""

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
        """This time divided by the other's, round by round, so that a machine's slow spells cancel."""
        return statistics.median(ours / theirs for ours, theirs in zip(self.samples, other.samples))


def _seconds(function: Callable[[], Any], calls: int) -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def compare(peers: dict[str, Callable[[], Any]], rounds: int = 9, turn: float = 0.02) -> dict[str, Timing]:
    """Each peer gets one turn a round: one call, or as many as fill `turn` seconds."""
    calls = {}
    for name, function in peers.items():
        function()  # Compiles, and makes any state.
        calls[name] = max(1, round(turn / _seconds(function, 1)))
    samples: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, function in peers.items():
            samples[name].append(_seconds(function, calls[name]))
    return {name: Timing(seconds) for name, seconds in samples.items()}


def take_half_the_cores() -> None:
    """For each of two ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // 2))


def hardware() -> str:
    if DEVICE.type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # A virtual machine's name for its CPU may not tell the generation.
        name += f", family {facts['cpu family']} model {facts['model']}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"
