"""Asking the MPI library whether it accepts GPU memory. A library that does not would crash on it."""

import ctypes
from enum import Enum, auto

import torch
from mpi4py import MPI


class GpuSupport(Enum):
    """The MPI calls that accept GPU memory: none, sends and receives, or all-reduces as well."""

    NONE = auto()
    MESSAGES = auto()
    MESSAGES_AND_SUMS = auto()


def gpu_support() -> GpuSupport:
    """Return which calls accept GPU memory, given that the user has passed `cuda_aware=True`.

    If the library cannot be queried, its sends and receives are assumed to accept GPU memory. All-reduces are
    trusted only in MPICH and its derivatives, since Open MPI's nonblocking reductions never accept it.
    """
    answer = _library_answer()
    if answer is False:
        return GpuSupport.NONE
    is_mpich = "MPICH" in MPI.Get_library_version() or "MVAPICH" in MPI.Get_library_version()
    return GpuSupport.MESSAGES_AND_SUMS if answer and is_mpich else GpuSupport.MESSAGES


def _library_answer() -> bool | None:
    """Return whether the library reports support for GPU memory, or None if it has no such query."""
    # A symbol lookup in mpi4py's extension also searches the MPI library that it links to.
    library = ctypes.CDLL(MPI.__file__)
    for kind in ("rocm", "hip") if torch.version.hip else ("cuda",):
        if (query := getattr(library, f"MPIX_Query_{kind}_support", None)) is not None:
            return bool(query())
    return None
