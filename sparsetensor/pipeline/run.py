"""Running one batch through this rank's stage: the loop that receives, runs a pass, and sends."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from .batches import Microbatch
from .grid import Grid
from .options import PipelineOptions
from .p2p import Request
from .p2p.trees import Message
from .schedule import Pass, Progress
from .stage import Gradients, MicrobatchGraph

# Records a `with` body on the timeline, under a name and the number of its microbatch.
Span = Callable[[str, int | None], AbstractContextManager[None]]
# Returns the context in which a batch's last backward pass runs.
LastBackward = Callable[[], AbstractContextManager[None]]


def run_batch(
    grid: Grid,
    microbatches: Sequence[Microbatch],
    options: PipelineOptions,
    forward: Callable[[Message, Microbatch], Message],
    span: Span,
    last_backward: LastBackward,
) -> None:
    """Run each microbatch's forward and backward pass, in the order in which their inputs arrive.

    In evaluation the backward messages are empty. They are still sent, to limit the microbatches in flight.

    Args:
        grid: this rank's place, and its channel.
        microbatches: this replica's part of the batch.
        options: its `in_flight` limits the microbatches in flight.
        forward: takes the received input, which is None on the first stage, and the microbatch. It returns
            the output, or on the last stage the tensor to differentiate and that tensor's gradient.
        span: records each pass on the timeline.
        last_backward: returns the context in which the last backward pass runs.
    """
    channel, count = grid.channel, len(microbatches)
    sources = {
        Pass.FORWARD: None if grid.is_first else grid.neighbour(-1),
        Pass.BACKWARD: None if grid.is_last else grid.neighbour(1),
    }
    posted = {
        kind: deque(channel.receive(peer) for _ in range(count))
        for kind, peer in sources.items()
        if peer is not None
    }
    graphs: deque[tuple[MicrobatchGraph, Gradients]] = deque()
    sends: deque[Request] = deque()

    def next_arrival(kinds: list[Pass]) -> Pass:
        """Return the kind of pass whose input arrives first, and wait for it if there is a choice."""
        if len(kinds) == 1:
            return kinds[0]
        heads = [posted[kind][0] for kind in kinds]
        return kinds[heads.index(channel.wait_any(heads))]

    progress = Progress.of_stage(
        grid.stage, grid.stages, count, options.in_flight, fixed_order=grid.shards > 1
    )
    while choices := progress.choices():
        kind = next_arrival(choices)
        number = progress.take(kind)
        message: Message = posted[kind].popleft().wait() if kind in posted else None
        with span(kind.value, number):
            if kind is Pass.FORWARD:
                graph, loss_grad = MicrobatchGraph(), None
                output = forward(None if grid.is_first else graph.enter(message), microbatches[number])
                if grid.is_last:
                    output, loss_grad = output
                message = graph.leave(output)
                _, needing_grad = message
                graphs.append((graph, [loss_grad] * len(needing_grad)))
                if not grid.is_last:
                    sends.append(channel.send(message, grid.neighbour(1)))
            else:
                graph, loss_grads = graphs.popleft()
                with last_backward() if number == count - 1 else nullcontext():
                    message = graph.backward(loss_grads if grid.is_last else message)
                if not grid.is_first:
                    sends.append(channel.send(message, grid.neighbour(-1)))
        while sends and sends[0].done():
            sends.popleft().wait()
    for request in sends:
        request.wait()
