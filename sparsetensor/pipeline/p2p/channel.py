"""`Channel`: non-blocking messages of tensors between ranks."""

import atexit
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import torch

from ...base import staging, text
from . import envelopes, exits, trees
from .decoder import Decoder
from .encoder import Encoder, snapshot
from .link import Link, Outcome
from .transport import connect

# Seconds to wait for peers to answer a farewell. Their own threads answer, so only a dead one is slow.
_GRACE = 5


def describe(error: BaseException) -> str:
    return text.printable(f"{type(error).__name__}: {error}"[:2000])


class Request:
    """A send or a receive that has been started."""

    def __init__(self, channel: "Channel", link: Link, outcome: Outcome, sending: bool) -> None:
        self.peer = link.peer
        self._channel, self._link, self._outcome, self._sending = channel, link, outcome, sending

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._outcome.at is not None

    def wait(self) -> Any:
        """The message, for a receive. After a send, its tensors may be changed again.

        Raises:
            TimeoutError: nothing happened within the channel's timeout. The request stays open.
            ConnectionError: the peer has exited or died, or a peer has failed.
            ValueError: the message was malformed.
        """
        self._channel.wait_any([self])
        if self._outcome.error is not None:
            raise self._outcome.error
        try:
            message = self._outcome.build()
        except ValueError as problem:
            raise self._link.malformed(problem) from None
        self._outcome.build = lambda: message
        return message


class Channel:
    """Sends tensors, alone or in tuples, lists and dicts, with no declared shapes. Make it on every rank.

    Messages from one rank to another arrive in order, bit for bit. A SparseTensor travels as its values, and
    its mask only once. A dense tensor travels as a bitmask and its nonzeros if that is smaller.

    Args:
        transport: "mpi", "torch", or an mpi4py communicator. By default, the launcher's own.
        device: where tensors arrive that were sent from an accelerator. "cuda" means this rank's own.
        timeout: the seconds that a wait may take.
        pack_zeros: whether to look for zeros in dense tensors.
        cuda_aware: whether MPI can be given CUDA memory. Otherwise it goes through pinned host memory.

    Attributes:
        rank, size: this rank's number, and how many there are.
        bytes_sent: all that this rank has handed to the transport, headers included.
        bytes_dense: the size of the tensors that it has sent, as dense ones.
    """

    def __init__(
        self,
        transport: Any = None,
        *,
        device: torch.device | str | None = None,
        timeout: float = 600,
        pack_zeros: bool = True,
        cuda_aware: bool = False,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        device = None if device is None else torch.device(device)
        if device is not None and device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {str(device)!r}, but PyTorch sees no CUDA device")
        self._transport = connect(transport, timeout, cuda_aware)
        self.rank, self.size, self.timeout = self._transport.rank, self._transport.size, timeout
        if device is None:
            device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
        elif device.type == "cuda" and device.index is None:
            device = torch.device("cuda", self._transport.local_rank % torch.cuda.device_count())
        self.device = device or torch.device("cpu")
        self.bytes_dense = 0
        self._pack_zeros, self._cuda_aware = pack_zeros, cuda_aware
        self._changed = threading.Condition()
        self._links: dict[int, Link] = {}
        self._closed: str | None = None
        # CUDA tensors are encoded on a thread, so that the caller does not wait for the device.
        self._stager = ThreadPoolExecutor(1, "sparsetensor staging")
        self._staging: Future[None] | None = None
        atexit.register(self._close_at_exit)

    @property
    def bytes_sent(self) -> int:
        return sum(link.bytes_sent for link in self._links.values())

    def send(self, message: Any, peer: int) -> Request:
        """Start sending. Do not change the message's tensors until the request is done."""
        return self._send(message, peer, remember=True)

    def receive(self, peer: int) -> Request:
        """Ask for the peer's next message."""
        link = self._link(peer)
        return Request(self, link, link.receive(), sending=False)

    def wait_any(self, requests: Sequence[Request]) -> Request:
        """The request that was done first, once any is."""
        if not requests:
            raise ValueError("wait_any needs at least one request")

        def failure() -> Exception | None:
            return next((link.ended for link in self._links.values() if link.failed), None)

        with self._changed:
            self._wait_for(
                lambda: any(map(Request.done, requests)) or failure() or self._closed, self.timeout
            )
            if done := [request for request in requests if request.done()]:
                return min(done, key=lambda request: request._outcome.at or 0)
            wanted = " or ".join(
                dict.fromkeys(
                    f"rank {r.peer} to take a message" if r._sending else f"a message from rank {r.peer}"
                    for r in requests
                )
            )
            if (cause := failure() or self._closed) is not None:
                raise ConnectionError(f"while rank {self.rank} waited for {wanted}, {cause}")
            raise TimeoutError(f"rank {self.rank} waited {self.timeout:g} s for {wanted}")

    def close(self) -> None:
        """Finish sending, and tell the peers. It happens by itself when the process exits."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def _send(self, message: Any, peer: int, remember: bool) -> Request:
        """Unless it must `remember` them, the peer keeps the message's masks no longer than its tensors."""
        tree, tensors = trees.flatten(message)
        link, outcome, tensors = self._link(peer), Outcome(), list(map(snapshot, tensors))
        self.bytes_dense += sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        ready = staging.ready_events(tensors)
        post = partial(self._post, link, outcome, tree, tensors, ready, remember)
        if ready or (self._staging is not None and not self._staging.done()):
            self._staging = self._stager.submit(post)
        else:
            post()
        return Request(self, link, outcome, sending=True)

    def _post(
        self,
        link: Link,
        outcome: Outcome,
        tree: Any,
        tensors: list[torch.Tensor],
        ready: dict[torch.device, torch.cuda.Event],
        remember: bool,
    ) -> None:
        descriptions, parts = [], []
        try:
            for tensor in tensors:
                with staging.side_stream(tensor.device, ready.get(tensor.device)):
                    description, own = link.encoder.encode(tensor, remember)
                descriptions.append(description)
                parts += own
            head = envelopes.seal(envelopes.MESSAGE, [tree, descriptions, link.encoder.forgotten()])
            link.send([*head, *parts], outcome)
        except Exception as error:  # The peer would take the next message for this one.
            link.say_farewell(f"rank {self.rank} could not send: {describe(error)}")
            link.complete(outcome, error)

    def _link(self, peer: int) -> Link:
        if self._closed:
            raise ConnectionError(self._closed)
        if type(peer) is not int or not 0 <= peer < self.size or peer == self.rank:
            raise ValueError(f"rank {self.rank} of {self.size} has no peer {peer!r}")
        with self._changed:
            if peer not in self._links:
                coders = Encoder(self._pack_zeros, self._cuda_aware), Decoder(self.device, self._cuda_aware)
                self._links[peer] = Link(peer, self._transport, self._changed, *coders)
            return self._links[peer]

    def _wait_for(self, condition: Callable[[], object], seconds: float) -> None:
        with self._changed:
            if not condition():
                with self._transport.awaited():
                    self._changed.wait_for(condition, min(seconds, threading.TIMEOUT_MAX))

    def _close_at_exit(self) -> None:
        self._close(exits.uncaught())

    def _close(self, error: BaseException | None) -> None:
        """With an error, the peers raise too, and name it."""
        if self._closed:
            return
        cause = None if error is None else f"rank {self.rank} failed: {describe(error)}"
        self._closed = "the channel is closed" + (f", since {cause}" if cause else "")
        atexit.unregister(self._close_at_exit)
        self._stager.shutdown(wait=cause is None)
        links = self._links.values()
        if cause is None:
            self._wait_for(lambda: all(link.ended or not link.unsent for link in links), self.timeout)
        for link in links:
            link.say_farewell(cause)
        self._wait_for(lambda: all(link.ended and not link.unsent for link in links), _GRACE)
        self._transport.close()
