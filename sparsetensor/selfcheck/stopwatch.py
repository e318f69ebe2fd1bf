"""Timing variants of one job against each other, with CUDA events on a GPU and the host's clock elsewhere."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

# The calls of one variant, each with different inputs. Their results are discarded.
Calls = Sequence[Callable[[], object]]

# A CUDA graph holds at least this many calls, so that the time to launch the graph is negligible.
_MIN_CALLS_PER_GRAPH = 16


def _call_all(calls: Calls) -> None:
    for call in calls:
        call()


def _captured(calls: Calls) -> Callable[[], None]:
    """Run the calls once to warm up, capture them in a CUDA graph, and return the graph's `replay`."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _call_all(calls)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        _call_all(calls)
    return graph.replay


def _seconds(run: Callable[[], None], device: torch.device) -> float:
    """Time one run, from an idle device until it is idle again."""
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    wait = (lambda: None) if device.type == "cpu" else torch.accelerator.synchronize
    wait()
    started = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - started


def compare(
    variants: Mapping[str, Calls], device: torch.device, *, rounds: int, in_graphs: bool
) -> dict[str, list[float]]:
    """Time the variants in alternation, and return each variant's seconds per call in every round.

    With `in_graphs`, a GPU replays the calls from CUDA graphs, which excludes the host's time. That GPU must
    be the current device.
    """
    runs: dict[str, tuple[Callable[[], None], int]] = {}
    for name, calls in variants.items():
        if in_graphs and device.type == "cuda":
            calls = [*calls] * math.ceil(_MIN_CALLS_PER_GRAPH / len(calls))
            run = _captured(calls)
        else:
            run = partial(_call_all, calls)
        run()  # A warm-up run, which compiles kernels and creates any state.
        runs[name] = run, len(calls)
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, (run, count) in runs.items():
            samples[name].append(_seconds(run, device) / count)
    return samples
