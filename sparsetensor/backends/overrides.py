"""The choices that `with route(...)` and `with backend(...)` blocks force, recorded per thread.

A block applies to the thread that entered it. It is recorded in PyTorch's thread-local state, which autograd
passes on to the threads that run a backward pass. Other threads do not inherit the block. So a pipeline
channel wraps the work for its thread in `with_current_choices`, and a collective's callback keeps the backend
that its DDP hook chose.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

from ..compat.torch_private import ThreadStateSlot


class BackendName(StrEnum):
    """The backend names that `backend` accepts."""

    TRITON = "triton"
    CPU = "cpu"
    TORCH = "torch"


class Route(StrEnum):
    """The route names that `route` accepts."""

    SPARSE = "sparse"
    DENSE = "dense"


class Choices(NamedTuple):
    """A forced route and a forced backend. None leaves that choice to the library."""

    route: Route | None = None
    backend: BackendName | None = None


_NOTHING_FORCED = Choices()
# The choices of every thread's open blocks, each under a unique token.
_open_blocks: dict[object, Choices] = {}
# The tokens of the blocks that this thread has entered, outermost first. Some may have ended since, because a
# generator's block can end on another thread.
_entered = ThreadStateSlot[tuple[object, ...]]("sparsetensor.overrides", default=())


def forced_choices() -> Choices:
    """Return the route and the backend that this thread's open blocks force."""
    choices = _NOTHING_FORCED
    for token in _entered.get() if _open_blocks else ():
        block = _open_blocks.get(token, _NOTHING_FORCED)
        choices = Choices(block.route or choices.route, block.backend or choices.backend)
    return choices


@contextmanager
def forcing(choices: Choices) -> Iterator[None]:
    """Force these choices on this thread. Blocks may end in any order, as happens inside generators."""
    token = object()
    _open_blocks[token] = choices
    try:
        _entered.set((*_still_open(), token))
        yield
    finally:
        del _open_blocks[token]
        if tokens := _still_open():
            _entered.set(tokens)
        else:
            _entered.clear()


def with_current_choices(work: Callable[[], None]) -> Callable[[], None]:
    """Wrap `work` so that it runs under this thread's current choices, whichever thread calls it."""
    choices = forced_choices()
    return work if choices == _NOTHING_FORCED else forcing(choices)(work)


def _still_open() -> tuple[object, ...]:
    """Return the tokens of this thread's blocks that have not ended."""
    return tuple(token for token in _entered.get() if token in _open_blocks)
