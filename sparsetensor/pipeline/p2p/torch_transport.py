"""The transport over torch.distributed.

Host buffers go through a dedicated gloo group, and GPU buffers through NCCL, as `nccl.py` describes. Gloo can
wait for only one operation at a time, so each peer and direction has a thread that does the waiting.

NCCL refuses two ranks that share a GPU. The ranks compare their GPUs' UUIDs to find such pairs, which then
exchange tensors through host memory.
"""

import atexit
import hashlib
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from ...base import staging
from .nccl import NEVER, Direction, NcclTransfers
from .transport import AllReduce

_TAG = 0
_NO_GPU = 0


def _join_torchrun() -> None:
    """Make the default process group from torchrun's environment, and destroy it at exit."""
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that are gone.
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    gpu_each = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    backend = "cpu:gloo,cuda:nccl" if gpu_each and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _gpu_identity(device: torch.device) -> int:
    """Return a number that identifies this GPU in the cluster, or `_NO_GPU` if NCCL must not be used.

    The device index is not enough, since two ranks may see one GPU under different indices. If the user has
    created the default process group without NCCL, the transport does not use NCCL either.
    """
    if device.type != "cuda" or "nccl" not in dist.get_backend_config():
        return _NO_GPU
    name = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + 1


@contextmanager
def _connecting_lazily() -> Iterator[None]:
    """Make NCCL groups that are created in the block use a separate communicator for each pair of ranks.

    After `init_process_group(device_id=...)`, a new group would connect at once, with one communicator for
    all its ranks. NCCL would then run a stage's transfers with its two neighbours one after the other. So the
    default group's device is hidden during the block.
    """
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = bound


class _Waiter(threading.Thread):
    """Waits for the transfers of one peer and direction, in order.

    A ThreadPoolExecutor cannot do this job. Python joins its threads before the channel closes at exit, and
    a receive is always pending until then.

    Attributes:
        transfers: for each transfer, a function that blocks until it is over, and the future to complete
            afterwards. None stops the thread.
    """

    def __init__(self) -> None:
        super().__init__(name="sparsetensor gloo", daemon=True)
        self.transfers: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        for finish, future in iter(self.transfers.get, None):
            try:
                finish()
            except Exception as error:
                future.set_exception(ConnectionError(error))
            else:
                future.set_result(None)
            del finish, future  # Otherwise the buffers would stay alive until the next transfer.


class TorchTransport:
    """A `Transport` over torch.distributed. If `launched` is false, this process is the only rank."""

    def __init__(self, timeout: float, *, launched: bool) -> None:
        if launched and not dist.is_initialized():
            _join_torchrun()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if launched else (0, 1)
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self._timeout = timedelta(seconds=min(max(timeout, 60), NEVER.total_seconds()))
        # The first group carries host buffers and signals. Any others are for GPU buffers and all-reduces.
        self._groups: list[dist.ProcessGroup] = []
        if launched:
            self._join_group(range(self.size), "gloo")
        self._device, self._gpus = torch.device("cpu"), [_NO_GPU] * self.size
        self._nccl: NcclTransfers | None = None
        self._nccl_reduce_groups: list[dist.ProcessGroup] = []
        # By peer, the threads that wait for sends and those that wait for receives.
        self._senders: defaultdict[int, _Waiter] = defaultdict(_Waiter)
        self._receivers: defaultdict[int, _Waiter] = defaultdict(_Waiter)

    def _join_group(self, ranks: Sequence[int], backend: str | None) -> "dist.ProcessGroup | None":
        """Make a group of these ranks, and return it if this rank is among them. This is a collective."""
        group = dist.new_group(list(ranks), self._timeout, backend)
        if isinstance(group, int):  # `new_group` returns an integer to the ranks outside the group.
            return None
        self._groups.append(group)
        return group

    def use_device(self, device: torch.device) -> None:
        self._device = device
        if self.size == 1:
            return
        gathered = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        gathered[self.rank] = _gpu_identity(device)
        dist.all_reduce(gathered, group=self._groups[0])
        before, self._gpus = self._gpus, gathered.tolist()
        if self._gpus != before and len(set(self._gpus) - {_NO_GPU}) > 1:
            members = [rank for rank, gpu in enumerate(self._gpus) if gpu != _NO_GPU]
            with _connecting_lazily():
                joined = {way: self._join_group(members, "nccl") for way in Direction}
            groups = {way: group for way, group in joined.items() if group is not None}
            self._nccl = NcclTransfers(self._groups[0], groups, members)

    def _can_use_nccl(self, ranks: Sequence[int]) -> bool:
        """Return whether these ranks are all on different GPUs. NCCL refuses ranks that share one."""
        return len({self._gpus[rank] for rank in ranks} - {_NO_GPU}) == len(ranks)

    def is_direct(self, peer: int) -> bool:
        return self._can_use_nccl([self.rank, peer])

    def send(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        return self._start(peer, buffers, sending=True)

    def receive(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        return self._start(peer, buffers, sending=False)

    def _start(self, peer: int, buffers: Sequence[torch.Tensor], *, sending: bool) -> Future[None]:
        """Post the host buffers now. The waiter transfers the GPU buffers, and completes the future."""
        # These are the group's own methods, which still work after the user's `destroy_process_group`.
        call = self._groups[0].send if sending else self._groups[0].recv
        future: Future[None] = Future()
        try:
            works = [call([buffer], peer, _TAG) for buffer in buffers if not buffer.is_cuda]
        except RuntimeError as error:
            future.set_exception(ConnectionError(error))
            return future

        def finish() -> None:
            for work in works:
                work.wait(NEVER)
            staging.select(self._device)  # The future's callbacks, which allocate, run on this thread too.
            if on_gpu := [buffer for buffer in buffers if buffer.is_cuda]:
                assert self._nccl is not None
                self._nccl.transfer(peer, on_gpu, sending=sending)

        (self._senders if sending else self._receivers)[peer].transfers.put((finish, future))
        return future

    def caller_waiting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def new_all_reduce(self, groups: Sequence[Sequence[int]]) -> AllReduce | None:
        """Use NCCL for each group that allows it. Gloo accepts CUDA tensors too, through the host."""
        fallback = "gloo" if self._device.type in ("cpu", "cuda") else None
        mine = None
        for ranks in groups:
            by_nccl = self._can_use_nccl(ranks)
            if (group := self._join_group(ranks, "cpu:gloo,cuda:nccl" if by_nccl else fallback)) is not None:
                mine = partial(self._all_reduce, group)
                self._nccl_reduce_groups += [group] if by_nccl else []
        return mine

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    @staticmethod
    def _all_reduce(group: "dist.ProcessGroup", vector: torch.Tensor) -> Callable[[], object]:
        return dist.all_reduce(vector, group=group, async_op=True).wait

    def close(self, *, failed: bool) -> None:
        # After a failure an all-reduce may never finish. Abort it first, because freeing any communicator
        # would wait for it.
        for group in self._nccl_reduce_groups if failed else ():
            group.abort()
        if self._nccl is not None:
            self._nccl.abort()
        waiters = [*self._senders.values(), *self._receivers.values()]
        for waiter in waiters:
            waiter.transfers.put(None)
        for waiter in waiters:
            waiter.join(timeout=1)
        if not any(waiter.is_alive() for waiter in waiters) and dist.is_initialized():
            for group in self._groups:
                try:
                    dist.destroy_process_group(group)
                except (ValueError, KeyError):  # The group was destroyed with an earlier default group.
                    continue
            self._groups.clear()
