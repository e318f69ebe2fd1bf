"""The transport over mpi4py.

MPI makes progress only during MPI calls, so a background thread polls all open requests. MPI's own waits
spin, and would take a core away from the computation. The thread therefore sleeps between polls, unless the
caller is waiting for a transfer.
"""

import atexit
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from mpi4py import MPI
from mpi4py.run import set_abort_status

from ...base import staging
from . import envelopes
from .mpi_support import GpuSupport, gpu_support
from .transport import AllReduce

# Before MPI 4, a count is a 32-bit integer.
_MAX_CALL_BYTES = 2**30
# The seconds between polls. Every poll takes the GIL, so the pause is longer while the caller computes. There
# is no pause while the caller waits and tensors are in transit.
_PAUSE_WHILE_WAITING = 2e-4
_PAUSE_WHILE_COMPUTING = 1e-3
_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))  # Windows has no `sched_yield`.
_DATATYPES = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.complex64: MPI.C_FLOAT_COMPLEX,
    torch.complex128: MPI.C_DOUBLE_COMPLEX,
}


class _Transfer(NamedTuple):
    """The MPI requests of one send, receive or all-reduce, with their buffers and their future.

    `source` is the peer for a receive, and None otherwise.
    """

    requests: list[MPI.Request]
    buffers: list[torch.Tensor]
    future: Future[None]
    source: int | None


class _DeferredStart(NamedTuple):
    """An all-reduce that may start when the CUDA event `ready` has completed, or at once if it is None."""

    ready: torch.cuda.Event | None
    start: Callable[[], None]


def _chunks(buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Split the buffers that are too long for one MPI call."""
    return [chunk for buffer in buffers for chunk in buffer.split(_MAX_CALL_BYTES // buffer.itemsize)]


def _mpi_buffer(tensor: torch.Tensor, datatype: MPI.Datatype = MPI.BYTE) -> tuple[MPI.buffer, MPI.Datatype]:
    """Describe a tensor's memory to mpi4py by its address, which works for any dtype and device."""
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), datatype


class MpiTransport:
    """A `Transport` over its own duplicate of an MPI communicator."""

    def __init__(self, communicator: MPI.Intracomm, timeout: float, *, cuda_aware: bool) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise RuntimeError(
                "MPI was started without MPI_THREAD_MULTIPLE, which the thread that moves messages needs: "
                "leave mpi4py.rc.thread_level at its default, and use an MPI that was built with it"
            )
        self._world = communicator.Dup()
        self._communicators: list[MPI.Comm] = [self._world]
        self.rank, self.size = self._world.rank, self._world.size
        node = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = node.rank
        node.Free()
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._cuda_aware = cuda_aware
        self._device, self._gpu_support = torch.device("cpu"), GpuSupport.NONE
        # Any thread adds to `_new`. Only the polling thread moves transfers from there to `_open`.
        self._new: deque[_Transfer] = deque()
        self._open: list[_Transfer] = []
        # All-reduces that start, in order, once the device has written their values.
        self._deferred: deque[_DeferredStart] = deque()
        # The length of this list counts the waiting callers. `append` and `pop` are atomic, but `+=` is not.
        self._waiting_callers: list[None] = []
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._poll, name="sparsetensor MPI", daemon=True)
        self._thread.start()

    def use_device(self, device: torch.device) -> None:
        if device == self._device:
            return
        self._device, self._gpu_support = device, GpuSupport.NONE
        if self._cuda_aware and device.type == "cuda":
            with self._on_device():
                self._gpu_support = gpu_support()
            if self._gpu_support is GpuSupport.NONE:
                warnings.warn(
                    "cuda_aware=True, but the MPI library says that it takes no GPU memory, so tensors go "
                    "through the host: turn the library's CUDA support on, or leave cuda_aware out",
                    RuntimeWarning,
                    stacklevel=4,
                )

    def is_direct(self, peer: int) -> bool:
        return self._gpu_support is not GpuSupport.NONE

    def _on_device(self) -> AbstractContextManager[object]:
        """Select the rank's GPU for a block, since the calling thread may have selected another GPU."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def send(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        chunks = _chunks(buffers)
        with self._on_device():
            requests = [self._world.Isend(_mpi_buffer(chunk), peer) for chunk in chunks]
        return self._start_polling(_Transfer(requests, chunks, Future(), source=None))

    def receive(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        chunks = _chunks(buffers)
        with self._on_device():
            requests = [self._world.Irecv(_mpi_buffer(chunk), peer, tag=0) for chunk in chunks]
        return self._start_polling(_Transfer(requests, chunks, Future(), source=peer))

    @contextmanager
    def caller_waiting(self) -> Iterator[None]:
        self._waiting_callers.append(None)
        self._wake.set()
        try:
            yield
        finally:
            self._waiting_callers.pop()

    def new_all_reduce(self, groups: Sequence[Sequence[int]]) -> AllReduce | None:
        colour = next((i for i, ranks in enumerate(groups) if self.rank in ranks), MPI.UNDEFINED)
        group = self._world.Split(colour)
        if colour == MPI.UNDEFINED:
            return None
        self._communicators.append(group)
        return partial(self._all_reduce, group)

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return float32 for 16-bit floats, which MPI does not have."""
        return torch.promote_types(dtype, torch.float32)

    def _all_reduce(self, group: MPI.Comm, vector: torch.Tensor) -> Callable[[], object]:
        direct = self._gpu_support is GpuSupport.MESSAGES_AND_SUMS and vector.device == self._device
        staged = vector if direct else staging.to_host(vector)
        future: Future[None] = Future()

        def start() -> None:
            chunks, datatype = _chunks([staged]), _DATATYPES[vector.dtype]
            requests = [group.Iallreduce(MPI.IN_PLACE, _mpi_buffer(chunk, datatype)) for chunk in chunks]
            self._start_polling(_Transfer(requests, chunks, future, source=None))

        def wait() -> None:
            try:
                with self.caller_waiting():
                    future.result(self._timeout)
            except TimeoutError:
                raise TimeoutError(f"rank {self.rank} waited {self._timeout:g} s for an all-reduce") from None
            if staged is not vector:
                vector.copy_(staged, non_blocking=vector.is_cuda)

        if vector.is_cuda or self._deferred:  # MPI matches all-reduces by their order.
            self._deferred.append(_DeferredStart(staging.ready_events([vector]).get(vector.device), start))
            self._wake.set()
        else:
            start()
        return wait

    def _start_polling(self, transfer: _Transfer) -> Future[None]:
        self._new.append(transfer)
        self._wake.set()
        return transfer.future

    def _poll(self) -> None:
        """Poll all open transfers until the transport closes. The background thread runs this loop."""
        selected = None
        while not self._closed and not MPI.Is_finalized():
            self._wake.clear()
            if selected != self._device:
                staging.select(selected := self._device)
            while self._deferred and ((ready := self._deferred[0].ready) is None or ready.query()):
                self._deferred[0].start()  # Dequeue it only afterwards, so that no later one starts first.
                self._deferred.popleft()
            while self._new:
                self._open.append(self._new.popleft())
            self._open = [transfer for transfer in self._open if not self._complete_if_done(transfer)]
            if not self._waiting_callers:
                self._wake.wait(_PAUSE_WHILE_COMPUTING)
            elif self._deferred or any(t.buffers[-1].nbytes > envelopes.SIZE for t in self._open):
                _yield_core()
            else:
                self._wake.wait(_PAUSE_WHILE_WAITING)

    @staticmethod
    def _complete_if_done(transfer: _Transfer) -> bool:
        """Complete the transfer's future if its requests have finished, and return whether they have."""
        statuses: list[MPI.Status] = []
        try:
            if not MPI.Request.Testall(transfer.requests, statuses):
                return False
        except MPI.Exception as error:
            transfer.future.set_exception(ConnectionError(error))
            return True
        if transfer.source is not None and any(
            s.Get_count() != buffer.nbytes for s, buffer in zip(statuses, transfer.buffers)
        ):
            transfer.future.set_exception(ValueError("it is shorter than its description says"))
        else:
            transfer.future.set_result(None)
        return True

    def close(self, *, failed: bool) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        if MPI.Is_finalized():
            return
        self._open += self._new
        for transfer in self._open:
            if transfer.source is not None:
                for request in filter(None, transfer.requests):
                    request.Cancel()
        self._open = [transfer for transfer in self._open if not MPI.Request.Testall(transfer.requests)]
        if self._open:  # MPI may still use their buffers, and MPI_Finalize might never return.
            atexit.register(self._open.clear)
            set_abort_status(1)
        else:
            for communicator in self._communicators:
                communicator.Free()
