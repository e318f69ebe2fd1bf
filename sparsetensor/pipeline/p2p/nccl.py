"""Moving GPU buffers between two ranks over NCCL, in an order that cannot deadlock.

An NCCL kernel spins until the peer has launched its own, and a launch can be held up until the kernels before
it have ended: by `cudaFree`, by loading a module, or by making a communicator. Two ranks that each sent first
could so wait for each other for ever. NCCL's rule is that all ranks launch in one order, but a pipeline sends
whenever it is ready. The ranks therefore agree on an order as they go, by one-byte signals over gloo:

    the lower rank                              the higher rank
    signals that it has its buffers      ->     takes its turn
                                         <-     signals, and launches
    takes its turn, and launches
    ends its turn, and signals           ->     ends its turn

Each rank has one turn, so two transfers that share a rank are launched one after the other, on all their
ranks. The oldest unfinished transfer thus has nothing before it. A rank that holds its turn waits only for a
lower rank, so the turns form no cycle either. Transfers still overlap once they are launched.
"""

import threading
from collections.abc import Sequence
from datetime import timedelta
from enum import IntEnum

import torch
import torch.distributed as dist

from ...base import staging

# When a wait of gloo's times out, it closes every connection. The channel keeps the time instead.
NEVER = timedelta(days=3650)


class Direction(IntEnum):
    """Whether a transfer goes to a higher or a lower rank. The value is the gloo tag of its signals."""

    UP = 1
    DOWN = 2


class NcclTransfers:
    """Sends and receives over NCCL. One thread for each peer and direction may call it.

    Args:
        signals: a gloo group of all ranks.
        groups: an NCCL group for each direction. PyTorch gives each pair in a group a communicator of its
            own, which it makes during the pair's first transfer.
        members: the ranks of those groups, in ascending order.
    """

    def __init__(
        self, signals: "dist.ProcessGroup", groups: "dict[Direction, dist.ProcessGroup]", members: list[int]
    ) -> None:
        self._signals, self._groups, self._members = signals, groups, members
        self._turn, self._aborted = threading.Lock(), False

    def transfer(self, peer: int, buffers: Sequence[torch.Tensor], *, sending: bool) -> None:
        """Send or fill buffers that no stream is using, and return when the GPU has done so."""
        is_higher = self._signals.rank() > peer
        direction = Direction.DOWN if is_higher == sending else Direction.UP
        group, signal = self._groups[direction], torch.zeros(1, dtype=torch.uint8, device="cpu")

        def tell() -> None:
            self._signals.send([signal], peer, direction).wait(NEVER)

        def hear() -> None:
            self._signals.recv([signal], peer, direction).wait(NEVER)

        def launch() -> "list[dist.Work]":
            self._check_not_aborted()
            call = group.send if sending else group.recv
            return [call([buffer], self._members.index(peer), 0) for buffer in buffers]

        # NCCL starts after the work on the current stream, so that must be an idle one.
        with staging.side_stream(buffers[0].device, purpose=(peer, direction)):
            if is_higher:
                hear()
                with self._turn:
                    tell()
                    works = launch()
                    hear()
            else:
                tell()
                hear()
                with self._turn:
                    works = launch()
                tell()
            for work in works:
                work.wait()  # Only the stream waits here. The thread waits at the end of the block.
        self._check_not_aborted()

    def _check_not_aborted(self) -> None:
        if self._aborted:
            raise RuntimeError("the channel was closed during a transfer")

    def abort(self) -> None:
        """Stop any kernel that still waits, and free the communicators without waiting for the peers."""
        self._aborted = True
        for group in self._groups.values():
            group.abort()
