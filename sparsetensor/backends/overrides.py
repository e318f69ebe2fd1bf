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


class _ThreadBlocks(NamedTuple):
    """A thread's open blocks, outermost first and keyed by unique tokens, and their combined choices."""

    blocks: dict[object, Choices]
    choices: Choices


_NO_BLOCKS = _ThreadBlocks({}, Choices())
_thread_blocks = ThreadStateSlot("sparsetensor.overrides", default=_NO_BLOCKS)
# The tokens of all threads' open blocks. While this set is empty, `forced_choices` skips the thread-local
# lookup.
_open_anywhere: set[object] = set()


def forced_choices() -> Choices:
    """Return the route and the backend that this thread's open blocks force."""
    if not _open_anywhere:
        return _NO_BLOCKS.choices
    blocks, choices = _thread_blocks.get()
    # A generator's block may have ended on another thread.
    return choices if _open_anywhere.issuperset(blocks) else _set_blocks(blocks)


@contextmanager
def forcing(choices: Choices) -> Iterator[None]:
    """Force these choices on this thread. Blocks may end in any order, as happens inside generators."""
    token = object()
    _open_anywhere.add(token)
    try:
        _set_blocks({**_thread_blocks.get().blocks, token: choices})
        yield
    finally:
        _open_anywhere.remove(token)
        _set_blocks(_thread_blocks.get().blocks)


def with_current_choices(work: Callable[[], None]) -> Callable[[], None]:
    """Wrap `work` so that it runs under this thread's current choices, whichever thread calls it."""
    choices = forced_choices()
    return work if choices == _NO_BLOCKS.choices else forcing(choices)(work)


def _set_blocks(blocks: dict[object, Choices]) -> Choices:
    """Drop the blocks that have ended, record the rest for this thread, and return what they force."""
    blocks = {token: block for token, block in blocks.items() if token in _open_anywhere}
    choices = Choices()
    for block in blocks.values():
        choices = Choices(block.route or choices.route, block.backend or choices.backend)
    if blocks:
        _thread_blocks.set(_ThreadBlocks(blocks, choices))
    else:
        _thread_blocks.clear()
    return choices
