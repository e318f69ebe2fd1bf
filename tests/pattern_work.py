"""Counting the work on masks that belongs before training, or in its first step."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from sparsetensor.backends import Positions
from sparsetensor.tensor.pattern import Pattern


@contextmanager
def pattern_work():
    """Yield a Counter of the patterns that the block makes or moves, and the tables built beside them."""
    counts = Counter()

    def counted(kind, function, applies=lambda *args: True):
        def call(*args, **kwargs):
            if applies(*args):
                counts[kind] += 1
            return function(*args, **kwargs)

        return call

    starts = Positions.block_starts
    patches = [
        (Pattern, "__init__", "made"),
        (Pattern, "to", "moved", lambda pattern, device: device != pattern.device),
        (Positions, "table", "tables", lambda positions, key, build: key not in positions.tables),
        (starts, "func", "tables"),
    ]
    with ExitStack() as stack:
        for owner, name, kind, *applies in patches:
            stack.enter_context(mock.patch.object(owner, name, counted(kind, getattr(owner, name), *applies)))
        yield counts
