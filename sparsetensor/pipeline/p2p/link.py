"""The connection to one peer: sending envelopes, and matching arriving messages with receives.

A link always has one receive posted on the transport, until the peer sends its farewell. A message can
therefore arrive before the caller asks for it, and the link learns at once when the peer closes or fails.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from . import envelopes
from .decoder import Decoder, Incoming
from .encoder import Encoder
from .transport import Transport
from .trees import Message


class Outcome:
    """The result of a send or a receive, which the link fills in when the transfer finishes.

    Attributes:
        finished_at: the time at which it finished, or None while it is pending.
        error: why it failed, if it did.
        build: returns the message that was received.
    """

    def __init__(self) -> None:
        self.finished_at: float | None = None
        self.error: Exception | None = None
        self.build: Callable[[], Message] = lambda: None


def _as_bytes(parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [part if part.dtype == torch.uint8 else part.view(torch.uint8) for part in parts if part.nbytes]


class Link:
    """Sends messages to one peer, and receives them in three steps: envelope, description and tensors.

    The receiving steps run as callbacks on the transport's threads. Every change of state holds the lock of
    the condition variable `changed`, and notifies it.

    Attributes:
        bytes_sent: the bytes that were handed to the transport for this peer.
        unsent: the number of sends that have not finished.
        end_reason: the error that says why the peer will send nothing more, or None while it still may.
        failed: whether `end_reason` is a failure, rather than a normal close.
    """

    def __init__(
        self, peer: int, transport: Transport, changed: threading.Condition, *, pack_zeros: bool
    ) -> None:
        self.peer, self._transport, self._changed = peer, transport, changed
        self.encoder, self._decoder = Encoder(pack_zeros=pack_zeros), Decoder(torch.device("cpu"))
        self.bytes_sent = self.unsent = 0
        self.end_reason: Exception | None = None
        self.failed = self._said_farewell = False
        # Messages that no receive has asked for yet, and receives whose message has not arrived yet.
        self._arrived: deque[Outcome] = deque()
        self._awaited: deque[Outcome] = deque()

    def listen(self) -> None:
        """Post the receive for the peer's next envelope."""
        self._receive_bytes_then(envelopes.SIZE, self._on_envelope)

    def use_device(self, device: torch.device, *, through_host: bool) -> None:
        """Switch devices, after `Transport.use_device`. No GPU tensor may be in transit."""
        direct = self._transport.is_direct(self.peer) and not through_host
        self.encoder.gpu = device if direct else None
        self._decoder.device, self._decoder.direct = device, direct

    def send(self, description: object, outcome: Outcome, parts: Sequence[torch.Tensor] = ()) -> None:
        """Start to send an envelope and its parts, and complete `outcome` when they have been sent."""

        def sent(future: Future[None]) -> None:
            error = future.exception()
            with self._changed:
                self.unsent -= 1
                self.complete(outcome, self._connection_lost(error) if error else None)

        buffers = [*envelopes.encode(description), *_as_bytes(parts)]
        with self._changed:
            if self._said_farewell:
                self.complete(outcome, self.end_reason or ConnectionError("the channel is closed"))
                return
            self.bytes_sent += sum(buffer.nbytes for buffer in buffers)
            self.unsent += 1
            self._transport.send(self.peer, buffers).add_done_callback(sent)

    def say_farewell(self, cause: str | None) -> None:
        """Tell the peer, once, that nothing more will come. Its receives then raise any `cause`."""
        with self._changed:
            if not self._said_farewell:
                self.send(cause, Outcome())
                self._said_farewell = True

    def receive(self) -> Outcome:
        """Return the outcome of the peer's next message, whether that has arrived or not."""
        with self._changed:
            if self._arrived:
                return self._arrived.popleft()
            outcome = Outcome()
            if self.end_reason is None:
                self._awaited.append(outcome)
            else:
                self.complete(outcome, self.end_reason)
            return outcome

    def complete(self, outcome: Outcome, error: Exception | None) -> None:
        """Mark the outcome as finished, and wake the threads that wait for it."""
        with self._changed:
            outcome.finished_at, outcome.error = time.monotonic(), error
            self._changed.notify_all()

    def malformed_error(self, problem: Exception) -> ValueError:
        return ValueError(f"refused a malformed message from rank {self.peer}: {problem}")

    def _connection_lost(self, error: BaseException | None) -> ConnectionError:
        return ConnectionError(f"the connection to rank {self.peer} broke, so it has probably died ({error})")

    def _receive_then(self, parts: Sequence[torch.Tensor], then: Callable[[], None]) -> None:
        """Fill these buffers, and then call `then`. An error in either step ends the link."""

        def filled(future: Future[None]) -> None:
            try:
                future.result()
                then()
            except ConnectionError as error:
                self._end(self._connection_lost(error), failed=True)
            except ValueError as error:
                self._end(self.malformed_error(error), failed=True)
            except Exception as error:
                self._end(error, failed=True)

        if buffers := _as_bytes(parts):
            self._transport.receive(self.peer, buffers).add_done_callback(filled)
        else:
            then()

    def _receive_bytes_then(self, length: int, then: Callable[[bytearray], None]) -> None:
        """Receive this many bytes, and call `then` with them."""
        block = bytearray(length)
        self._receive_then(
            [torch.frombuffer(block, dtype=torch.uint8)] if length else [], lambda: then(block)
        )

    def _on_envelope(self, block: bytearray) -> None:
        """Check an envelope, and receive the rest of its description."""
        envelope = envelopes.decode(block)
        self._receive_bytes_then(
            envelope.missing, lambda rest: self._on_description(envelope.description(rest))
        )

    def _on_description(self, description: object) -> None:
        """Handle a farewell, or allocate the buffers of a message's tensors and receive them."""
        if description is None or isinstance(description, str):
            self._on_farewell(description)
        else:
            incoming = self._decoder.expect(description)
            self._receive_then(incoming.parts, partial(self._on_tensors, incoming))

    def _on_farewell(self, cause: str | None) -> None:
        """End the link. The peer has closed its channel or, if it gives a cause, has failed."""
        with self._changed:
            self.say_farewell(cause=None)  # This answer completes the receive that the peer has posted.
            reason = f"rank {self.peer} has exited, or closed its channel" if cause is None else cause
            self._end(ConnectionError(reason), failed=cause is not None)

    def _on_tensors(self, incoming: Incoming) -> None:
        """Hand a complete message to the oldest pending receive, or queue it for a later receive."""
        build = incoming.resolve_masks()
        with self._changed:
            if self._awaited:
                outcome = self._awaited.popleft()
            else:
                self._arrived.append(outcome := Outcome())
            outcome.build = build
            self.complete(outcome, error=None)
        self.listen()

    def _end(self, reason: Exception, *, failed: bool) -> None:
        """Record that the peer will send nothing more, and fail every pending receive with `reason`."""
        with self._changed:
            self.end_reason, self.failed = reason, failed
            while self._awaited:
                self.complete(self._awaited.popleft(), reason)
            self._changed.notify_all()
