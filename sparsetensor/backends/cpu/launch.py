"""Running a kernel on torch's own threads. `compiling.py` turns Python functions into kernels.

A kernel is a C function `(arguments_at, part, parts)` that does part number `part` of the work.

A kernel's arguments are a named tuple of integers: sizes, flags and addresses. The names of addresses end in
`_at`. `launch` writes the tuple to memory as int64, and the kernel reads it back with
`read_fields(arguments_at, TheTuple)`. A kernel that reads a mask takes a `Mask` first, followed directly by
its own arguments.
"""

import ctypes
import os
from array import array
from typing import NamedTuple

import torch

from ...compat.torch_private import CPU_LIBRARY
from .compiling import CompiledKernel, KernelBody, kernel
from .memory import call_kernel, read_fields

# The fewest entries per thread. With less work, waking a thread costs more time than it saves.
GRAIN = 32768

# `torch_parallel_for(begin, end, grain, function, context)` is `at::parallel_for` in torch's stable C ABI.
_parallel_for = ctypes.CDLL(CPU_LIBRARY).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Launch(NamedTuple):
    """What precedes a kernel's arguments in memory."""

    kernel_at: int
    parts: int


@kernel
def _run_parts() -> KernelBody:
    """The function that torch calls on each thread, with that thread's range of parts."""

    def run(begin: int, end: int, launch_at: int) -> None:
        fields = read_fields(launch_at, _Launch)
        for part in range(begin, end):
            call_kernel(fields.kernel_at, launch_at + 8 * len(fields), part, fields.parts)

    return run


def thread_count(work: int) -> int:
    """Return how many threads to use for `work` entries.

    A forked child process uses one thread, because OpenMP does not survive a fork.
    """
    if work < 2 * GRAIN or _forked:
        return 1
    return min(torch.get_num_threads(), work // GRAIN)


def launch(compiled: CompiledKernel, arguments: tuple[int, ...], *, threads: int) -> None:
    """Run a kernel and wait for it. The caller must keep alive each tensor whose address it passes."""
    memory = array("q", (compiled.address, threads, *arguments))
    if _parallel_for(0, threads, 1, _run_parts().address, memory.buffer_info()[0]):
        raise RuntimeError("PyTorch could not run a kernel of sparsetensor on its CPU threads")
