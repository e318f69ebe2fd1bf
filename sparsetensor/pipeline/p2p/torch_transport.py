"""The transport over torch.distributed.

Messages use a gloo group of their own. Its calls can only be waited for one by one, so there is a waiting
thread for each peer and direction. All-reduces use the default backend, such as NCCL.
"""

import atexit
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from queue import SimpleQueue

import torch
import torch.distributed as dist

from .options import ChannelOptions
from .transport import AllReduce

# When a wait of gloo's times out, it closes every connection. The channel keeps the time instead.
_NEVER = timedelta(days=3650)
_TAG = 0


def _join_torchrun() -> None:
    """Make the default process group from torchrun's environment, and destroy it at exit."""
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that are gone.
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    gpu_each = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    backend = "cpu:gloo,cuda:nccl" if gpu_each and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


class _Waiter(threading.Thread):
    """Waits for the transfers of one peer and direction, in order. None in the queue stops it."""

    def __init__(self) -> None:
        super().__init__(name="sparsetensor gloo", daemon=True)
        self.transfers: SimpleQueue[tuple[list[dist.Work], Future[None]] | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        while (transfer := self.transfers.get()) is not None:
            works, future = transfer
            try:
                for work in works:
                    work.wait(_NEVER)
            except RuntimeError as error:
                future.set_exception(ConnectionError(error))
            else:
                future.set_result(None)
            del transfer, works, future, work  # They hold the buffers.


class TorchTransport:
    """A `Transport` over torch.distributed. If it was not `launched`, this process is the only rank."""

    def __init__(self, options: ChannelOptions, *, launched: bool) -> None:
        if launched and not dist.is_initialized():
            _join_torchrun()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if launched else (0, 1)
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self._timeout = timedelta(seconds=min(max(options.timeout, 60), _NEVER.total_seconds()))
        # The first group carries the messages, and any others are for all-reduces.
        self._groups: list[dist.ProcessGroup] = []
        if launched:
            self._join_group(range(self.size), "gloo")
        # By peer, the threads that wait for sends and those that wait for receives.
        self._senders: defaultdict[int, _Waiter] = defaultdict(_Waiter)
        self._receivers: defaultdict[int, _Waiter] = defaultdict(_Waiter)

    def _join_group(self, ranks: Sequence[int], backend: str | None) -> "dist.ProcessGroup | None":
        """Make a group of these ranks, and return it if this rank is among them. This is a collective."""
        group = dist.new_group(list(ranks), self._timeout, backend)
        if not isinstance(group, dist.ProcessGroup):
            return None
        self._groups.append(group)
        return group

    # These use the group's own methods, which still work after the user's `destroy_process_group`.
    def send(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        return self._start(self._groups[0].send, self._senders[peer], peer, buffers)

    def receive(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        return self._start(self._groups[0].recv, self._receivers[peer], peer, buffers)

    @staticmethod
    def _start(
        call: Callable[[list[torch.Tensor], int, int], "dist.Work"],
        waiter: _Waiter,
        peer: int,
        buffers: Sequence[torch.Tensor],
    ) -> Future[None]:
        """Make the call for each buffer, and have the waiter complete the returned future."""
        future: Future[None] = Future()
        try:
            works = [call([buffer], peer, _TAG) for buffer in buffers]
        except RuntimeError as error:
            future.set_exception(ConnectionError(error))
        else:
            waiter.transfers.put((works, future))
        return future

    def caller_waiting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def new_all_reduce(self, groups: Sequence[Sequence[int]], device: torch.device) -> AllReduce | None:
        mine, backend = None, "gloo" if device.type == "cpu" else None
        for ranks in groups:
            if (group := self._join_group(ranks, backend)) is not None:
                mine = partial(self._all_reduce, group)
        return mine

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    @staticmethod
    def _all_reduce(group: "dist.ProcessGroup", vector: torch.Tensor) -> Callable[[], object]:
        return dist.all_reduce(vector, group=group, async_op=True).wait

    def close(self) -> None:
        waiters = [*self._senders.values(), *self._receivers.values()]
        for waiter in waiters:
            waiter.transfers.put(None)
        for waiter in waiters:
            waiter.join(timeout=1)
        if not any(waiter.is_alive() for waiter in waiters) and dist.is_initialized():
            for group in self._groups:
                try:
                    dist.destroy_process_group(group)
                except (ValueError, KeyError):  # It went with an earlier default group.
                    continue
            self._groups.clear()
