"""Choosing between torch.distributed and MPI. Only the chosen transport is imported and started."""

import os
from typing import TYPE_CHECKING, TypeAlias

import torch.distributed as dist

from .transport import Transport

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# What a user may pass as `transport`: "mpi", "torch", an mpi4py communicator, or None to choose by the
# launcher.
TransportChoice: TypeAlias = "str | Intracomm | None"

# Each MPI launcher sets one of these environment variables to the number of ranks.
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def connect(choice: TransportChoice, timeout: float, *, cuda_aware: bool) -> Transport:
    """Start the chosen transport, by default the one that matches the launcher. This is a collective."""
    launched_by_torch = dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    mpi_size = max(int(os.environ.get(name) or 1) for name in _MPI_SIZES)
    if choice is None:
        choice = "mpi" if not launched_by_torch and (mpi_size > 1 or "PMIX_RANK" in os.environ) else "torch"
    if choice == "torch":
        from .torch_transport import TorchTransport

        if cuda_aware:
            raise ValueError("cuda_aware=True is for transport='mpi' only: leave it out under torchrun")
        if not launched_by_torch and mpi_size > 1:
            raise RuntimeError(
                "mpiexec started this process: pass transport='mpi', or start it with torchrun"
            )
        return TorchTransport(timeout, launched=launched_by_torch)
    if choice != "mpi" and type(choice).__module__ != "mpi4py.MPI":
        raise ValueError(f"transport must be 'mpi', 'torch' or an mpi4py communicator, not {choice!r}")
    try:
        from .mpi_transport import MPI, MpiTransport
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "transport='mpi' needs mpi4py and an MPI library: pip install mpi4py, and also mpich if the "
            "machine has no MPI of its own"
        ) from error
    if MPI.COMM_WORLD.size == 1 and max(mpi_size, int(os.environ.get("WORLD_SIZE") or 1)) > 1:
        raise RuntimeError(
            "several ranks were started, but MPI sees this one alone: use the mpiexec of the library that "
            "mpi4py loads, or torchrun with transport='torch'"
        )
    return MpiTransport(MPI.COMM_WORLD if isinstance(choice, str) else choice, timeout, cuda_aware=cuda_aware)
