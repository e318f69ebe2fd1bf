"""One batch through a stage: the schedule's passes, with their messages."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .batches import Microbatch
from .grid import Grid
from .p2p import Request
from .schedule import Pass, Progress
from .stage import Flight

Span = Callable[[str, int | None], AbstractContextManager[Any]]


def run(
    grid: Grid,
    microbatches: Sequence[Microbatch],
    in_flight: int,
    forward: Callable[[Any, Microbatch], Any],
    span: Span,
    last_backward: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> None:
    """`forward` takes the received input, or None on the first stage. On the last, it gives the tensor to
    differentiate, and that tensor's gradient. Without gradients the backward messages are empty, and only
    bound what is in flight."""
    channel, count = grid.channel, len(microbatches)
    sources = {
        Pass.FORWARD: None if grid.first else grid.rank - 1,
        Pass.BACKWARD: None if grid.last else grid.rank + 1,
    }
    posted = {
        kind: deque(channel.receive(peer) for _ in range(count))
        for kind, peer in sources.items()
        if peer is not None
    }
    flights: deque[tuple[Flight, Any]] = deque()
    sends: deque[Request] = deque()

    def next_arrival(kinds: list[Pass]) -> Pass:
        if len(kinds) == 1:
            return kinds[0]
        heads = [posted[kind][0] for kind in kinds]
        return kinds[heads.index(channel.wait_any(heads))]

    progress = Progress(count, in_flight, is_first=grid.first, is_last=grid.last)
    while choices := progress.choices():
        kind = next_arrival(choices)
        number = progress.take(kind)
        message: Any = posted[kind].popleft().wait() if kind in posted else None
        with span(kind.value, number):
            if kind is Pass.FORWARD:
                flight, seed = Flight(), None
                output = forward(None if grid.first else flight.enter(message), microbatches[number])
                if grid.last:
                    output, seed = output
                message = flight.leave(output)
                flights.append((flight, [seed] * len(message[1])))
                if not grid.last:
                    sends.append(channel.send(message, grid.rank + 1))
            else:
                flight, seeds = flights.popleft()
                with last_backward() if number == count - 1 else nullcontext():
                    message = flight.backward(seeds if grid.last else message)
                if not grid.first:
                    sends.append(channel.send(message, grid.rank - 1))
        while sends and sends[0].done():
            sends.popleft().wait()
    for request in sends:
        request.wait()
