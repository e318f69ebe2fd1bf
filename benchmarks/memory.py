"""Peak memory, each figure from a process of its own."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from . import dense_baseline as rivals
from .timing import DEVICE


def _peak_so_far() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # Its ru_maxrss would include the parent's peak.
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure(build: Callable[[], Callable[[], Any]], chosen: dict[Any, str]) -> float:
    rivals.CHOSEN.update(chosen)  # Timing the dense ways again would take memory.
    start_up = _peak_so_far()
    run = build()
    for _ in range(2):
        run()
    return (_peak_so_far() - start_up) / 1e6


def peak_megabytes(build: Callable[[], Callable[[], Any]]) -> float:
    """Through building a workload and running it twice. On CUDA: what torch allocated. On the CPU: the growth
    of a process that has imported torch and transformers, so Numba counts against us."""
    return in_new_process(partial(_measure, build, rivals.CHOSEN))


def in_new_process(measure: Callable[[], float]) -> float:
    """So that no figure gains from memory that an earlier one has freed."""
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "resnet")]
    multiprocessing.set_forkserver_preload(["torch._dynamo", "sparsetensor", *models])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(measure).result()
