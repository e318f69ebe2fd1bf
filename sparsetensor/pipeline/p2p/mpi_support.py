"""Asking the MPI library what it can do with GPU memory. Given an address that it cannot read, it crashes."""

import ctypes
from enum import Enum, auto

import torch
from mpi4py import MPI


class GpuSupport(Enum):
    """The calls that may be given GPU memory."""

    NONE = auto()
    MESSAGES = auto()
    MESSAGES_AND_SUMS = auto()


def gpu_support() -> GpuSupport:
    """Return what may be given GPU memory, where the user has said that the library is CUDA-aware.

    A library that cannot be asked is trusted with messages. Only MPICH and its descendants are trusted with
    sums, since Open MPI's nonblocking reductions never take GPU memory.
    """
    answer = _library_answer()
    if answer is False:
        return GpuSupport.NONE
    is_mpich = "MPICH" in MPI.Get_library_version() or "MVAPICH" in MPI.Get_library_version()
    return GpuSupport.MESSAGES_AND_SUMS if answer and is_mpich else GpuSupport.MESSAGES


def _library_answer() -> bool | None:
    """Return whether the library says that it takes GPU memory, or None if it has no such query."""
    library = ctypes.CDLL(MPI.__file__)  # A look-up in mpi4py's extension also searches the library under it.
    for kind in ("rocm", "hip") if torch.version.hip else ("cuda",):
        if (query := getattr(library, f"MPIX_Query_{kind}_support", None)) is not None:
            return bool(query())
    return None
