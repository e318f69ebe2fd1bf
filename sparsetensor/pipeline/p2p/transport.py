"""The interface that a channel needs of torch.distributed or MPI, and the choice between the two."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch
import torch.distributed as dist

from .options import ChannelOptions

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# What a user may pass as `transport`: "mpi", "torch", an mpi4py communicator, or None for the launcher's own.
TransportChoice: TypeAlias = "str | Intracomm | None"
# Starts to sum a vector in place over one group of ranks, and returns a function that waits for the sum.
AllReduce: TypeAlias = Callable[[torch.Tensor], Callable[[], object]]

# Each MPI launcher gives the number of ranks in one of these environment variables.
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


class Transport(Protocol):
    """Moves buffers of flat bytes between ranks.

    Between two ranks they arrive in order, each in a buffer of its own length. Futures complete on the
    transport's own threads, while the caller computes.

    Attributes:
        rank, size: this rank's number, and how many ranks there are.
        local_rank: its number among the ranks of its machine.
    """

    rank: int
    size: int
    local_rank: int

    def send(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        """Start to send the buffers."""

    def receive(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        """Start to fill the buffers."""

    def caller_waiting(self) -> AbstractContextManager[None]:
        """Mark a block in which the caller only waits, so that the transport may use its core."""

    def new_all_reduce(self, groups: Sequence[Sequence[int]], device: torch.device) -> AllReduce | None:
        """Return the all-reduce over this rank's group, or None if it is in none. This is a collective.

        The groups are disjoint lists of ranks, and the vectors will be on `device`.
        """

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype that an all-reduce needs for such values."""

    def close(self) -> None:
        """Stop the transport's threads, and free its groups."""


def connect(choice: TransportChoice, options: ChannelOptions) -> Transport:
    """Start the chosen transport, or else the one of the launcher. This is a collective."""
    by_torch = dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    mpi_size = max(int(os.environ.get(name) or 1) for name in _MPI_SIZES)
    if choice is None:
        choice = "mpi" if not by_torch and (mpi_size > 1 or "PMIX_RANK" in os.environ) else "torch"
    if choice == "torch":
        from .torch_transport import TorchTransport

        if options.cuda_aware:
            raise ValueError("cuda_aware=True is for transport='mpi'")
        if not by_torch and mpi_size > 1:
            raise RuntimeError(
                "mpiexec started this process: pass transport='mpi', or start it with torchrun"
            )
        return TorchTransport(options, launched=by_torch)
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
    return MpiTransport(MPI.COMM_WORLD if isinstance(choice, str) else choice, options)
