"""The limit on how much a file may unpack to."""

from ..base import text

# Stored as indices, a mask can declare any size. A real checkpoint is not pruned beyond 99.99% as a whole.
_LARGEST_RATIO = 10_000
_ALWAYS_PLAUSIBLE = 2**26


class TooLargeError(ValueError):
    """A source unpacks to more than is allowed."""


def plausible_size(file_bytes: int) -> int:
    """Return the most that honest files of this size unpack to."""
    return max(_ALWAYS_PLAUSIBLE, _LARGEST_RATIO * file_bytes)


class Allowance:
    """Counts the bytes that a source unpacks to, before the memory or the disk is taken."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0

    def spend(self, nbytes: int) -> None:
        """Count this many bytes more, and raise TooLargeError if that passes the limit."""
        self.spent += nbytes
        if self.spent > self.limit:
            raise TooLargeError(
                f"it unpacks to at least {self.spent:,} bytes, and the limit is {text.size(self.limit)}. "
                "If you trust it, give `sparsetensor pack` or `unpack` a higher --size-limit"
            )
