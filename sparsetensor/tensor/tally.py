"""Counts the ops that fell back to dense copies of packed tensors. `sparsetensor.fallbacks` reports them."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from ..compat.torch_private import OpOverload
from .view import PackedView


class Fallback(NamedTuple):
    """One op's number of calls, the total bytes of its dense copies, and the first parameter involved."""

    op: str
    calls: int
    dense_bytes: int
    parameter: str | None


_seen: dict[OpOverload, Fallback] = {}
_counting = threading.Lock()


def count(op: OpOverload, tensors: Iterable[PackedView]) -> None:
    """Count one call of the op, which has made dense copies of these tensors."""
    tensors = list(tensors)
    if not tensors:
        return
    nbytes = sum(t.numel() * t.element_size() for t in tensors if type(t.numel()) is int)
    name = next(filter(None, (tensor._packed.name for tensor in tensors)), None)
    with _counting:
        old = _seen.get(op) or Fallback(str(op), 0, 0, None)
        _seen[op] = Fallback(old.op, old.calls + 1, old.dense_bytes + nbytes, old.parameter or name)


def read(*, reset: bool) -> list[Fallback]:
    """Return the count of each op so far. With `reset`, counting then starts again."""
    with _counting:
        rows = list(_seen.values())
        if reset:
            _seen.clear()
    return rows
