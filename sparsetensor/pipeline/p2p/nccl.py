"""Moving GPU buffers between two ranks over NCCL, in an order that cannot deadlock.

An NCCL kernel spins until the peer has launched the matching kernel. A launch, in turn, can block until
earlier kernels have finished, because of `cudaFree`, loading a module or creating a communicator. Two ranks
that both send first could therefore wait for each other for ever. NCCL's rule is that all ranks launch in the
same order, but a pipeline stage sends whenever it is ready.

So no NCCL receive is posted ahead. When the envelope has arrived over gloo and both ranks have their buffers,
they agree on an order by one-byte signals over gloo. Each rank has one lock, called its turn:

    the lower rank                              the higher rank
    signals that it has its buffers      ->     takes its turn
                                         <-     signals, and launches
    takes its turn, and launches
    ends its turn, and signals           ->     ends its turn

Two transfers that share a rank are thus launched one after the other, in the same order on all their ranks,
and no kernel is ever queued ahead of the oldest unfinished transfer. A rank that holds its turn waits only
for a lower rank, so the locks cannot form a cycle either. All-reduces need no turn, because a stage starts
them only after it has received everything.

Transfers still overlap once they are launched, since each pair of ranks has a communicator for each
direction. `tests/pipeline/test_gpus.py` runs this protocol on gloo groups that block as NCCL does at its
worst. It has not run on NCCL itself.
"""

import threading
from collections.abc import Sequence
from datetime import timedelta
from enum import IntEnum

import torch
import torch.distributed as dist

from ...base import staging

# Gloo closes every connection when a wait times out. So gloo gets no real timeout, and the channel enforces
# its own.
NEVER = timedelta(days=3650)


class Direction(IntEnum):
    """Whether a transfer goes to a higher or a lower rank. The value is the gloo tag of its signals."""

    UP = 1
    DOWN = 2


class NcclTransfers:
    """Sends and receives over NCCL. One thread for each peer and direction may call it.

    Args:
        signals: a gloo group of all ranks.
        groups: an NCCL group for each direction. PyTorch creates a separate communicator for each pair of
            ranks in a group, during the pair's first transfer.
        members: the ranks of those groups, in ascending order.
    """

    def __init__(
        self, signals: "dist.ProcessGroup", groups: "dict[Direction, dist.ProcessGroup]", members: list[int]
    ) -> None:
        self._signals, self._groups, self._members = signals, groups, members
        self._turn, self._aborted = threading.Lock(), False

    def transfer(self, peer: int, buffers: Sequence[torch.Tensor], *, sending: bool) -> None:
        """Send or receive buffers that no stream is using, and return when the GPU has finished."""
        is_higher = self._signals.rank() > peer
        direction = Direction.DOWN if is_higher == sending else Direction.UP
        group, signal = self._groups[direction], torch.zeros(1, dtype=torch.uint8, device="cpu")

        def send_signal() -> None:
            self._signals.send([signal], peer, direction).wait(NEVER)

        def wait_for_signal() -> None:
            self._signals.recv([signal], peer, direction).wait(NEVER)

        def launch() -> "list[dist.Work]":
            self._check_not_aborted()
            call = group.send if sending else group.recv
            return [call([buffer], self._members.index(peer), 0) for buffer in buffers]

        # NCCL waits for the work on the current stream, so switch to an idle stream.
        with staging.side_stream(buffers[0].device, purpose=(peer, direction)):
            if is_higher:
                wait_for_signal()
                with self._turn:
                    send_signal()
                    works = launch()
                    wait_for_signal()
            else:
                send_signal()
                wait_for_signal()
                with self._turn:
                    works = launch()
                send_signal()
            for work in works:
                work.wait()  # Only the stream waits here. The thread waits at the end of the block.
        self._check_not_aborted()

    def _check_not_aborted(self) -> None:
        if self._aborted:
            raise RuntimeError("the channel was closed during a transfer")

    def abort(self) -> None:
        """Stop any kernel that still waits, and free the communicators.

        They are aborted rather than destroyed, because destroying a communicator can wait for the peer.
        """
        self._aborted = True
        for group in self._groups.values():
            group.abort()
