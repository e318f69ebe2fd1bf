"""What the `route` and `backend` blocks of this thread are forcing.

A block belongs to the thread that entered it. It is recorded in PyTorch's own state for that thread, which
autograd hands to the threads that run a backward pass. Work for any other thread goes through `carrying`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

from ..compat.torch_private import ThreadStateSlot


class BackendName(StrEnum):
    """The backends, by the names that `backend` takes."""

    TRITON = "triton"
    CPU = "cpu"
    TORCH = "torch"


class Route(StrEnum):
    """The routes, by the names that `route` takes."""

    SPARSE = "sparse"
    DENSE = "dense"


class Choices(NamedTuple):
    """A forced route and a forced backend. None leaves that choice to the library."""

    route: Route | None = None
    backend: BackendName | None = None


class _ThreadBlocks(NamedTuple):
    """A thread's open blocks, outermost first and each under its own token, and what they force together."""

    blocks: dict[object, Choices]
    choices: Choices


_NO_BLOCKS = _ThreadBlocks({}, Choices())
_thread_blocks = ThreadStateSlot("sparsetensor.overrides", default=_NO_BLOCKS)
# The tokens of all threads' open blocks. While there are none, a product need not look at its thread.
_open_anywhere: set[object] = set()


def forced_choices() -> Choices:
    """Return the route and the backend that this thread's blocks are forcing now."""
    if not _open_anywhere:
        return _NO_BLOCKS.choices
    blocks, choices = _thread_blocks.get()
    # A generator's block may have ended on another thread.
    return choices if _open_anywhere.issuperset(blocks) else _set_blocks(blocks)


@contextmanager
def forcing(choices: Choices) -> Iterator[None]:
    """Force these choices on this thread. Blocks may end in any order, as those of two generators do."""
    token = object()
    _open_anywhere.add(token)
    try:
        _set_blocks({**_thread_blocks.get().blocks, token: choices})
        yield
    finally:
        _open_anywhere.remove(token)
        _set_blocks(_thread_blocks.get().blocks)


def carrying(work: Callable[[], None]) -> Callable[[], None]:
    """Return a function that does the work under this thread's present choices, on whichever thread."""
    choices = forced_choices()
    return work if choices == _NO_BLOCKS.choices else forcing(choices)(work)


def _set_blocks(blocks: dict[object, Choices]) -> Choices:
    """Record as this thread's those of the blocks that are still open, and return what they force."""
    blocks = {token: block for token, block in blocks.items() if token in _open_anywhere}
    choices = Choices()
    for block in blocks.values():
        choices = Choices(block.route or choices.route, block.backend or choices.backend)
    if blocks:
        _thread_blocks.set(_ThreadBlocks(blocks, choices))
    else:
        _thread_blocks.clear()
    return choices
