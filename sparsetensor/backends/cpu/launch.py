"""Compiling a kernel, and running it on as many threads as torch uses.

A kernel is a C function `(arguments_at, part, parts)` that does its share of the work. Its arguments are
integers: sizes and addresses. So one threaded loop, compiled once, launches them all.
"""

import hashlib
import os
import threading
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import torch
from numba import prange

from .memory import call

Part = Callable[[int, int, int], None]

# Below this many entries a thread, waking it costs more than it saves.
GRAIN = 32768

_WORKQUEUE_LOCK = threading.Lock()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return decorator(cache=True)(function)
    except RuntimeError:  # No writable folder for the cache: compile once a process.
        return decorator()(function)


@cache
def _source_digest() -> str:
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "interface.py", folder.parent / "positions.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It must not allocate or raise."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def inlined_helper(function: Callable[..., Any]) -> Any:
    """A helper that is called so often, with so many arguments, that passing them would show."""
    return numba.njit(
        function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
    )


def kernel(specialise: Callable[..., Part]) -> Callable[..., Any]:
    """Decorates a function from NumPy scalar types and constants to a kernel. Each is compiled once."""

    @cache
    def compiled(*constants: Any) -> Any:
        part = specialise(*constants)
        # A cache file each, since ranks that compile at once could mix up the entries of a shared one. Numba
        # watches only the kernel's own source, so the name also stands for its helpers'.
        part.__qualname__ = "_".join(
            [specialise.__name__, _source_digest(), *(getattr(c, "__name__", str(c)) for c in constants)]
        )
        return _cached(partial(numba.cfunc, "void(int64, int64, int64)", error_model="numpy"), part)

    return compiled


@partial(_cached, partial(numba.njit, parallel=True, nogil=True))
def _all_parts(kernel_at: int, arguments_at: int, parts: int) -> None:
    for part in prange(parts):
        call(kernel_at, arguments_at, part, parts)


def thread_count(work: int) -> int:
    """How many threads to give `work` entries. A forked child gets one: OpenMP does not survive a fork."""
    if work < 2 * GRAIN or _forked:
        return 1
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, work // GRAIN)


def launch(compiled: Any, threads: int, *arguments: int) -> None:
    """The caller keeps alive every tensor whose address it passes."""
    memory = array("q", arguments)
    if threads == 1:
        compiled.ctypes(memory.buffer_info()[0], 0, 1)
        return
    with _thread_pool():
        users_count = numba.get_num_threads()
        if users_count != threads:
            numba.set_num_threads(threads)
        try:
            _all_parts(compiled.address, memory.buffer_info()[0], threads)
        finally:
            if users_count != threads:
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
