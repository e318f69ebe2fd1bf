"""Limiting the size that a file may unpack to, so that a small file cannot exhaust memory or disk."""

from ..base import text

# A mask that is stored as indices can declare any dense size. No real checkpoint is more than 99.99% sparse.
_LARGEST_RATIO = 10_000
_ALWAYS_PLAUSIBLE = 2**26


class TooLargeError(ValueError):
    """A source unpacks to more than is allowed."""


def plausible_size(file_bytes: int) -> int:
    """Return the most bytes that a real checkpoint of this file size could unpack to."""
    return max(_ALWAYS_PLAUSIBLE, _LARGEST_RATIO * file_bytes)


class ByteBudget:
    """Counts the bytes that a source unpacks to, before any memory or disk space is allocated for them."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0

    def spend(self, nbytes: int) -> None:
        """Add `nbytes` to the count, and raise TooLargeError if the total exceeds the limit."""
        self.spent += nbytes
        if self.spent > self.limit:
            raise TooLargeError(
                f"it unpacks to at least {self.spent:,} bytes, and the limit is {text.size(self.limit)}. "
                "If you trust it, give `sparsetensor pack` or `unpack` a higher --size-limit"
            )
