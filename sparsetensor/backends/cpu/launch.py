"""Compiling a kernel, and running it on as many threads as torch uses.

A kernel is a C function `(arguments_at, part, parts)` that does part number `part` of the work. Because all
kernels have this signature, one threaded Numba loop, compiled once, launches them all.

A kernel's arguments are a named tuple of integers: sizes, flags and addresses. The names of addresses end in
`_at`. `launch` writes the tuple to memory as int64, and the kernel reads it back with
`read_fields(arguments_at, TheTuple)`. A kernel that reads a mask takes a `Mask` first, followed directly by
its own arguments.

On Linux, Numba shares torch's OpenMP runtime. It uses its own `workqueue` pool if `libgomp` is missing, and
on other systems, where a second OpenMP runtime can crash. `NUMBA_THREADING_LAYER` overrides this choice, and
`sparsetensor check` prints the result. Each launch sets Numba's thread count, and restores it afterwards.
"""

import hashlib
import os
import sys
import threading
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numba
import torch
from numba import prange

from .memory import call_kernel

# A kernel as it is written in Python: `run(arguments_at, part, parts)`.
KernelBody = Callable[[int, int, int], None]


class CompiledKernel(Protocol):
    """The part of Numba's `CFunc` that a launch uses."""

    address: int
    ctypes: KernelBody


# The fewest entries per thread. With less work, waking a thread costs more time than it saves.
GRAIN = 32768

_SIGNATURE = "void(int64, int64, int64)"
_PRIORITY, _DEFAULT_PRIORITY = "NUMBA_THREADING_LAYER_PRIORITY", ["tbb", "omp", "workqueue"]
_WORKQUEUE_LOCK = threading.Lock()
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Apply a Numba decorator that compiles immediately, using the disk cache if possible.

    A damaged cache entry is replaced. If the disk is full or read-only, each process compiles for itself.
    """
    try:
        return decorator(cache=True)(function)
    except (OSError, RuntimeError):  # Numba raises RuntimeError if no cache folder is writable.
        pass
    except Exception:  # Unpickling a damaged file can raise anything.
        with suppress(Exception):
            numba.njit(function, cache=True).recompile()  # This only empties the function's index.
            return decorator(cache=True)(function)
    return decorator()(function)  # An error in the function itself is raised from here.


@cache
def _source_digest() -> str:
    """Hash every file that can change a kernel's machine code."""
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "interface.py", folder.parent / "positions.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


def helper(function: Callable[..., object]) -> Callable[..., Any]:
    """Compile a function that only kernels call. It must not allocate or raise."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def inlined_helper(function: Callable[..., object]) -> Callable[..., Any]:
    """Compile a `helper` that is always inlined, because passing its many arguments would be too slow."""
    return numba.njit(
        function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
    )


def kernel(specialise: Callable[..., KernelBody]) -> Callable[..., CompiledKernel]:
    """Decorate a function that takes NumPy scalar types and constants, and returns a kernel's body.

    The decorated function returns that body compiled. Each set of constants is compiled once.
    """

    @cache
    def compiled(*constants: type | int, **flags: bool) -> CompiledKernel:
        body = specialise(*constants, **flags)
        # Give each specialisation its own cache file, since ranks that compile at the same time could mix up
        # the entries of a shared file. Numba notices changes only in the kernel's own source file, so the
        # name includes a hash of the helpers' sources too.
        names = [getattr(one, "__name__", str(one)) for one in (*constants, *chain(*flags.items()))]
        body.__qualname__ = "_".join([specialise.__name__, _source_digest(), *names])
        return _cached(partial(numba.cfunc, _SIGNATURE, error_model="numpy"), body)

    return compiled


def _all_parts(kernel_at: int, arguments_at: int, parts: int) -> None:
    for part in prange(parts):
        call_kernel(kernel_at, arguments_at, part, parts)


@cache
def _threaded_loop() -> Callable[[int, int, int], None]:
    """Return `_all_parts` compiled. This starts Numba's threads, so `_thread_pool` must come first."""
    return _cached(partial(numba.njit, _SIGNATURE, parallel=True, nogil=True), _all_parts)


def thread_count(work: int) -> int:
    """Return how many threads to use for `work` entries.

    A forked child process uses one thread, because OpenMP does not survive a fork.
    """
    if work < 2 * GRAIN or _forked:
        return 1
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, work // GRAIN)


def launch(compiled: CompiledKernel, arguments: tuple[int, ...], *, threads: int) -> None:
    """Run a kernel and wait for it. The caller must keep alive each tensor whose address it passes."""
    memory = array("q", arguments)
    arguments_at, _ = memory.buffer_info()
    if threads == 1:
        compiled.ctypes(arguments_at, 0, 1)
        return
    with _thread_pool():
        users_count = numba.get_num_threads()
        if users_count != threads:
            numba.set_num_threads(threads)
        try:
            _threaded_loop()(compiled.address, arguments_at, threads)
        finally:
            if users_count != threads:
                numba.set_num_threads(users_count)


@cache
def _thread_pool() -> AbstractContextManager[object]:
    """Start Numba's threads, and return the context manager that a launch must enter."""
    # On Linux, Numba's OpenMP layer shares torch's threads, while TBB's threads would compete with them. On
    # other systems the OpenMP layer loads a second runtime, which can crash. If the user has chosen a layer
    # or a priority order, that choice is kept.
    if list(numba.config.THREADING_LAYER_PRIORITY) == _DEFAULT_PRIORITY and _PRIORITY not in os.environ:
        first = ["omp", "workqueue"] if sys.platform == "linux" else ["workqueue", "omp"]
        numba.config.THREADING_LAYER_PRIORITY = [*first, "tbb"]
    torch_count = torch.get_num_threads()
    numba.get_num_threads()
    # Numba has just set the thread count of the shared OpenMP runtime.
    if torch.get_num_threads() != torch_count:
        torch.set_num_threads(torch_count)
    # Numba's own pool aborts the process when two threads enter it.
    return _WORKQUEUE_LOCK if numba.threading_layer() == "workqueue" else nullcontext()


def threading_layer() -> str:
    """Start Numba's threads, and return the name of the library that runs them."""
    _thread_pool()
    return numba.threading_layer()  # type: ignore[no-any-return]
