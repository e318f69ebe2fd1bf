"""mpi4py. MPI moves data only while it is being called, so one thread polls all open requests.

It sleeps between polls, unless the caller waits for a transfer: MPI's own waits spin, and would take a core
from the computation.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from mpi4py import MPI
from mpi4py.run import set_abort_status

from ...base import staging
from . import envelopes

# Before MPI 4, a count is a 32-bit integer.
_MOST_BYTES = 2**30
# Seconds between polls, by whether the caller is waiting and whether a tensor is on its way. Every poll takes
# the GIL from a caller that computes.
_NAPS = {(True, True): 0, (True, False): 2e-4, (False, True): 1e-3, (False, False): 5e-3}
_SUMMED = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.complex64: MPI.C_FLOAT_COMPLEX,
    torch.complex128: MPI.C_DOUBLE_COMPLEX,
}


class _Job(NamedTuple):
    requests: list[MPI.Request]
    buffers: list[torch.Tensor]
    future: Future[None]
    receiving: bool


def _pieces(buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        piece
        for buffer in buffers
        for piece in (
            buffer.split(_MOST_BYTES // buffer.itemsize) if buffer.nbytes > _MOST_BYTES else [buffer]
        )
    ]


def _memory(tensor: torch.Tensor, datatype: MPI.Datatype = MPI.BYTE) -> Any:
    return [MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), datatype]


class MpiTransport:
    def __init__(self, communicator: MPI.Intracomm, timeout: float, cuda_aware: bool) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise RuntimeError(
                "MPI was started without MPI_THREAD_MULTIPLE, which the thread that moves messages needs: "
                "leave mpi4py.rc.thread_level at its default, and use an MPI that was built with it"
            )
        self._world = communicator.Dup()
        self._communicators = [self._world]
        self.rank, self.size = self._world.rank, self._world.size
        node = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = node.rank
        node.Free()
        self._timeout, self._cuda_aware = min(timeout, threading.TIMEOUT_MAX), cuda_aware
        self._new: deque[_Job] = deque()
        self._open: list[_Job] = []
        # Sums that start, in order, once the device has written their values.
        self._deferred: deque[tuple[torch.cuda.Event, Callable[[], None]]] = deque()
        self._waits: list[None] = []
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._poll, name="sparsetensor MPI", daemon=True)
        self._thread.start()

    def send(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        pieces = _pieces(buffers)
        return self._watch(
            _Job([self._world.Isend(_memory(p), peer) for p in pieces], pieces, Future(), False)
        )

    def receive(self, peer: int, buffers: Sequence[torch.Tensor]) -> Future[None]:
        pieces = _pieces(buffers)
        requests = [self._world.Irecv(_memory(piece), peer, 0) for piece in pieces]
        return self._watch(_Job(requests, pieces, Future(), True))

    @contextmanager
    def awaited(self) -> Iterator[None]:
        self._waits.append(None)
        self._wake.set()
        try:
            yield
        finally:
            self._waits.pop()

    def split(self, groups: Sequence[Sequence[int]], device: torch.device) -> Any:
        colour = next((i for i, ranks in enumerate(groups) if self.rank in ranks), MPI.UNDEFINED)
        group: Any = self._world.Split(colour)
        if colour == MPI.UNDEFINED:
            return None
        self._communicators.append(group)
        return group

    def summed_as(self, dtype: torch.dtype) -> torch.dtype:
        """MPI has no 16-bit floats."""
        return torch.promote_types(dtype, torch.float32)

    def add_up(self, group: Any, vector: torch.Tensor) -> Callable[[], object]:
        staged = vector if self._cuda_aware and vector.is_cuda else staging.to_host(vector)
        future: Future[None] = Future()

        def start() -> None:
            pieces, datatype = _pieces([staged]), _SUMMED[vector.dtype]
            requests = [group.Iallreduce(MPI.IN_PLACE, _memory(piece, datatype)) for piece in pieces]
            self._watch(_Job(requests, pieces, future, False))

        def wait() -> None:
            try:
                with self.awaited():
                    future.result(self._timeout)
            except TimeoutError:
                raise TimeoutError(f"rank {self.rank} waited {self._timeout:g} s for an all-reduce") from None
            if staged is not vector:
                vector.copy_(staged, non_blocking=True)

        if vector.is_cuda:
            self._deferred.append((staging.ready_events([vector])[vector.device], start))
        else:
            start()
        return wait

    def _watch(self, job: _Job) -> Future[None]:
        self._new.append(job)
        self._wake.set()
        return job.future

    def _poll(self) -> None:
        while not self._closed and not MPI.Is_finalized():
            self._wake.clear()
            while self._deferred and self._deferred[0][0].query():
                self._deferred.popleft()[1]()
            while self._new:
                self._open.append(self._new.popleft())
            self._open = [job for job in self._open if not self._finish(job)]
            moving = any(job.buffers[-1].nbytes > envelopes.SIZE for job in self._open)
            if nap := _NAPS[bool(self._waits), moving or bool(self._deferred)]:
                self._wake.wait(nap)
            else:
                os.sched_yield()

    @staticmethod
    def _finish(job: _Job) -> bool:
        statuses: list[MPI.Status] = []
        try:
            if not MPI.Request.Testall(job.requests, statuses):
                return False
        except MPI.Exception as error:
            job.future.set_exception(ConnectionError(error))
            return True
        if job.receiving and any(s.Get_count() != buffer.nbytes for s, buffer in zip(statuses, job.buffers)):
            job.future.set_exception(ValueError("it is shorter than its description says"))
        else:
            job.future.set_result(None)
        return True

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        if MPI.Is_finalized():
            return
        self._open += self._new
        for request in (
            request for job in self._open if job.receiving for request in job.requests if request
        ):
            request.Cancel()
        self._open = [job for job in self._open if not MPI.Request.Testall(job.requests)]
        if self._open:  # MPI may still use their buffers, and MPI_Finalize might never return.
            atexit.register(self._open.clear)
            set_abort_status(1)
        else:
            for communicator in self._communicators:
                communicator.Free()
