"""`Channel`, which sends messages of tensors between ranks without blocking."""

import atexit
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Self

import torch

from ...backends.overrides import with_current_choices
from ...base import staging, text
from . import exits, trees
from .connection import TransportChoice, connect
from .encoder import sendable
from .link import Link, Outcome
from .trees import Message, Tree

# Seconds to wait for peers to answer a farewell. A peer answers from a background thread, so only a dead peer
# takes this long.
_FAREWELL_TIMEOUT = 5


def describe_error(error: BaseException) -> str:
    """Return an error's type and text, short and printable, to be shown on another rank."""
    return text.printable(f"{type(error).__name__}: {error}"[:2000])


class Request:
    """A send or a receive that has been started.

    Attributes:
        peer: the rank at the other end.
    """

    def __init__(self, channel: "Channel", link: Link, outcome: Outcome, *, sending: bool) -> None:
        self.peer = link.peer
        self._channel, self._link, self._outcome, self._sending = channel, link, outcome, sending

    def done(self) -> bool:
        """Return whether the request has finished, so that `wait` would not block."""
        return self._outcome.finished_at is not None

    def wait(self) -> Message:
        """Wait until the send or the receive has finished. After a send, its tensors may be modified.

        Returns:
            The message for a receive, and None for a send.

        Raises:
            TimeoutError: if nothing happened within the channel's timeout. The request stays open.
            ConnectionError: if the peer has exited or died, or any peer has failed.
            ValueError: if the message was malformed.
        """
        self._channel.wait_any([self])
        if self._outcome.error is not None:
            raise self._outcome.error
        try:
            message = self._outcome.build()
        except ValueError as problem:
            raise self._link.malformed_error(problem) from None
        self._outcome.build = lambda: message
        return message


class Channel:
    """Sends tensors, alone or in tuples, lists and dicts, without declaring their shapes.

    Create it on every rank. Messages from one rank to another arrive in order, bit for bit. For a
    SparseTensor only the kept values are sent, and the mask is sent once. A dense tensor is sent as a bitmask
    and its nonzeros if that is smaller. Under torchrun, tensors go from one GPU to another over NCCL.

    Args:
        transport: "mpi", "torch", or an mpi4py communicator. The default is "mpi" under mpiexec, and
            otherwise "torch".
        device: the destination of tensors that were sent from an accelerator. "cuda" means this rank's GPU.
        timeout: how many seconds a wait may take.
        pack_zeros: whether to leave the zeros out of dense tensors, where that saves bytes.
        cuda_aware: whether MPI accepts CUDA memory. If not, tensors are copied through pinned host memory.

    Attributes:
        rank, size: this rank's number, and the number of ranks.
        bytes_dense: the bytes that the tensors sent so far would occupy if they were dense.

    Example:
        >>> with st.pipeline.Channel() as channel:  # doctest: +SKIP
        ...     if channel.rank == 0:
        ...         channel.send({"step": 3, "hidden": torch.randn(8, 64).relu()}, peer=1).wait()
        ...     elif channel.rank == 1:
        ...         message = channel.receive(peer=0).wait()
    """

    def __init__(
        self,
        transport: TransportChoice = None,
        *,
        device: torch.device | str | None = None,
        timeout: float = 600,
        pack_zeros: bool = True,
        cuda_aware: bool = False,
    ) -> None:
        exits.register_exit_handler()
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        device = None if device is None else torch.device(device)
        if device is not None and device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {str(device)!r}, but PyTorch sees no CUDA device")
        self._transport = connect(transport, timeout, cuda_aware=cuda_aware)
        self.rank, self.size, self.timeout = self._transport.rank, self._transport.size, timeout
        self.bytes_dense, self._pack_zeros = 0, pack_zeros
        # The links notify this condition variable whenever their state changes.
        self._changed = threading.Condition()
        self._links: dict[int, Link] = {}
        self._closed_reason: str | None = None
        # CUDA tensors are encoded on a thread, so that the caller does not wait for the device.
        self._staging_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sparsetensor staging")
        self._last_staged: Future[None] | None = None
        if device is None and torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
        self._use_device(device or torch.device("cpu"))
        atexit.register(self._close_at_exit)

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has handed to the transport, headers included."""
        return sum(link.bytes_sent for link in self._links.values())

    def send(self, message: Message, peer: int) -> Request:
        """Start to send a message. Do not modify its tensors until the request is done.

        Args:
            message: tensors, numbers, strings and None, alone or nested in tuples, lists and dicts.
            peer: the rank that receives it.

        Raises:
            TypeError: if the message holds any other type. Nothing is sent in that case.
            ValueError: if `peer` is this rank, or is not a valid rank.
            ConnectionError: if the channel is closed.
        """
        return self._send(message, peer, cache_masks=True)

    def receive(self, peer: int) -> Request:
        """Start to receive a peer's next message. The request's `wait` returns the message.

        Args:
            peer: the rank that sends it.

        Raises:
            ValueError: if `peer` is this rank, or is not a valid rank.
            ConnectionError: if the channel is closed.
        """
        link = self._link(peer)
        return Request(self, link, link.receive(), sending=False)

    def wait_any(self, requests: Sequence[Request]) -> Request:
        """Wait until any of the requests is done, and return the one that was done first.

        Args:
            requests: one or more sends or receives of this channel.

        Raises:
            TimeoutError: if none was done within the channel's timeout.
            ConnectionError: if a peer has failed, or the channel is closed.
        """
        if not requests:
            raise ValueError("wait_any needs at least one request")

        def failure() -> Exception | None:
            return next((link.end_reason for link in self._links.values() if link.failed), None)

        with self._changed:
            self._wait_for(
                lambda: any(map(Request.done, requests)) or failure() or self._closed_reason, self.timeout
            )
            if done := [request for request in requests if request.done()]:
                return min(done, key=lambda request: request._outcome.finished_at or 0)
            wanted = " or ".join(
                dict.fromkeys(
                    f"rank {r.peer} to take a message" if r._sending else f"a message from rank {r.peer}"
                    for r in requests
                )
            )
            if (cause := failure() or self._closed_reason) is not None:
                raise ConnectionError(f"while rank {self.rank} waited for {wanted}, {cause}")
            raise TimeoutError(f"rank {self.rank} waited {self.timeout:g} s for {wanted}")

    def close(self) -> None:
        """Finish sending, and notify the peers. This happens automatically when the process exits."""
        self._close(error=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def _use_device(self, device: torch.device, *, through_host: bool = False) -> None:
        """Change the channel's device. This is a collective, and no GPU tensor may be in transit.

        With `through_host`, GPU tensors are copied through host memory even if the transport could send them
        directly.
        """
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", self._transport.local_rank % torch.cuda.device_count())
        self.device, self._through_host = device, through_host
        self._transport.use_device(device)
        for link in self._links.values():
            link.use_device(device, through_host=through_host)

    def _send(self, message: Message, peer: int, *, cache_masks: bool) -> Request:
        """Start to send a message. Without `cache_masks`, the peer does not cache the message's masks."""
        tree, tensors = trees.flatten(message)
        link = self._link(peer)
        tensors = list(map(sendable, tensors))
        outcome = Outcome()
        self.bytes_dense += sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        ready = staging.ready_events(tensors)
        post = partial(self._encode_and_send, link, outcome, tree, tensors, ready, cache_masks=cache_masks)
        # A message of CPU tensors must not overtake a message that is still on the staging thread.
        if ready or (self._last_staged is not None and not self._last_staged.done()):
            self._staging_thread.submit(staging.select, self.device)
            self._last_staged = self._staging_thread.submit(with_current_choices(post))
        else:
            post()
        return Request(self, link, outcome, sending=True)

    def _encode_and_send(
        self,
        link: Link,
        outcome: Outcome,
        tree: Tree,
        tensors: list[torch.Tensor],
        ready: dict[torch.device, torch.cuda.Event],
        *,
        cache_masks: bool,
    ) -> None:
        """Encode the tensors after their `ready` events, and hand the message to the link."""
        descriptions, parts = [], []
        try:
            for tensor in tensors:
                with staging.side_stream(tensor.device, ready.get(tensor.device), purpose="send"):
                    description, tensor_parts = link.encoder.encode(tensor, cache_mask=cache_masks)
                descriptions.append(description)
                parts += tensor_parts
            link.send([tree, descriptions, link.encoder.evict_masks()], outcome, parts)
        except Exception as error:  # End the link, or the peer would mistake the next message for this one.
            link.say_farewell(f"rank {self.rank} could not send: {describe_error(error)}")
            link.complete(outcome, error)

    def _link(self, peer: int) -> Link:
        """Return the link to this peer, which is made on first use."""
        if self._closed_reason:
            raise ConnectionError(self._closed_reason)
        if type(peer) is not int or not 0 <= peer < self.size or peer == self.rank:
            raise ValueError(f"rank {self.rank} of {self.size} has no peer {peer!r}")
        with self._changed:
            if peer not in self._links:
                self._links[peer] = Link(peer, self._transport, self._changed, pack_zeros=self._pack_zeros)
                self._links[peer].use_device(self.device, through_host=self._through_host)
                self._links[peer].listen()
            return self._links[peer]

    def _wait_for(self, condition: Callable[[], object], seconds: float) -> None:
        """Wait until the condition holds or `seconds` have passed. A timeout does not raise."""
        with self._changed:
            if not condition():
                with self._transport.caller_waiting():
                    self._changed.wait_for(condition, min(seconds, threading.TIMEOUT_MAX))

    def _close_at_exit(self) -> None:
        self._close(exits.uncaught_exception())

    def _close(self, error: BaseException | None) -> None:
        """Send a farewell to all peers, and stop. If `error` is given, the peers' waits raise it too."""
        if self._closed_reason:
            return
        cause = None if error is None else f"rank {self.rank} failed: {describe_error(error)}"
        self._closed_reason = "the channel is closed" + (f", since {cause}" if cause else "")
        atexit.unregister(self._close_at_exit)
        self._staging_thread.shutdown(wait=cause is None)
        links = self._links.values()
        if cause is None:
            self._wait_for(lambda: all(link.end_reason or not link.unsent for link in links), self.timeout)
        for link in links:
            link.say_farewell(cause)
        self._wait_for(lambda: all(link.end_reason and not link.unsent for link in links), _FAREWELL_TIMEOUT)
        self._transport.close(failed=cause is not None)
