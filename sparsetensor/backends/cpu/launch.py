"""Compiling a kernel, and running it on as many threads as torch uses."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numba
import torch

Kernel = Callable[..., Any]

# Below this many entries a thread, waking it costs more than it saves.
GRAIN = 32768

_WORKQUEUE_LOCK = threading.Lock()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _compile(function: Kernel, **options: Any) -> Kernel:
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy", **options)
    except RuntimeError:  # No writable folder for the cache: compile once a process.
        return numba.njit(function, nogil=True, error_model="numpy", **options)


def serial(function: Kernel) -> Kernel:
    """Compile a kernel. One that is launched takes `(args, part, parts)` and does that share of the work."""
    return _compile(function)


def threaded(function: Kernel) -> Kernel:
    """Compile the `prange` loop over a kernel's parts. It takes `(parts, *args)`."""
    return _compile(function, parallel=True)


def thread_count(work: int) -> int:
    """How many threads to give `work` entries. A forked child gets one: OpenMP does not survive a fork."""
    if work < 2 * GRAIN or _forked:
        return 1
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, work // GRAIN)


def launch(part: Kernel, all_parts: Kernel, threads: int, args: tuple[Any, ...]) -> None:
    if threads == 1:
        part(args, 0, 1)
        return
    with _thread_pool():
        users_count = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            all_parts(threads, *args)
        finally:
            numba.set_num_threads(users_count)


@cache
def _thread_pool() -> AbstractContextManager[Any]:
    """Start Numba's threads, and return what a launch must hold."""
    torch_count = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != torch_count:  # They share one OpenMP runtime, whose count Numba just set.
        torch.set_num_threads(torch_count)
    # Numba's own pool aborts the process when two threads enter it.
    return _WORKQUEUE_LOCK if numba.threading_layer() == "workqueue" else nullcontext()
