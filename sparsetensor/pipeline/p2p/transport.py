"""The interface through which a channel uses torch.distributed or MPI."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

import torch

# Starts to sum a vector in place over one group of ranks, and returns a function that waits for the sum.
AllReduce: TypeAlias = Callable[[torch.Tensor], Callable[[], object]]


class Transport(Protocol):
    """Moves flat byte buffers between ranks.

    Buffers between two ranks arrive in the order in which they were sent. Each receive buffer must have the
    length of the buffer that was sent. Futures complete on the transport's own threads, while the caller
    computes.

    Attributes:
        rank, size: this rank's number, and how many ranks there are.
        local_rank: its number among the ranks of its machine.
    """

    rank: int
    size: int
    local_rank: int

    def use_device(self, device: torch.device) -> None:
        """Set the rank's device, which the transport's threads then select. This is a collective."""

    def is_direct(self, peer: int) -> bool:
        """Return whether GPU buffers can be exchanged with this peer without a copy to the host."""

    def send(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        """Start to send the buffers."""

    def receive(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        """Start to fill the buffers."""

    def caller_waiting(self) -> AbstractContextManager[None]:
        """Mark a block in which the caller only waits, so that the transport may use its CPU core."""

    def new_all_reduce(self, groups: Sequence[Sequence[int]]) -> AllReduce | None:
        """Return the all-reduce over this rank's group, or None if it is in none. This is a collective.

        The groups are disjoint lists of ranks.
        """

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype to which values of `dtype` must be converted for an all-reduce."""

    def close(self, *, failed: bool) -> None:
        """Stop the transport's threads, and free its groups. If the rank has `failed`, wait for no peer."""
