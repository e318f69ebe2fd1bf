"""`fallbacks`: a report of the ops that made dense copies of packed tensors, and how often."""

from dataclasses import dataclass

from ..base import text
from ..tensor import tally


@dataclass(frozen=True, repr=False)
class Fallbacks:
    """The result of `fallbacks`, which prints as a table.

    Attributes:
        rows: one for each op, the costliest first. Each has `op`, `calls`, `dense_bytes` and `parameter`,
            the name of the first parameter that the op was seen on.
    """

    rows: tuple[tally.Fallback, ...]

    def __repr__(self) -> str:
        if not self.rows:
            return "no op has taken the dense fallback"
        body = [
            [row.op, text.printable(row.parameter or "-"), f"{row.calls:,}", text.size(row.dense_bytes)]
            for row in self.rows
        ]
        calls, nbytes = sum(row.calls for row in self.rows), sum(row.dense_bytes for row in self.rows)
        total = ["total", "", f"{calls:,}", text.size(nbytes)]
        return text.table(["op", "first seen on", "calls", "dense copies"], body, total, left=2)


def fallbacks(*, reset: bool = False) -> Fallbacks:
    """Return the ops that have no packed implementation, and so have run on dense copies in this process.

    Their results are exact, but each call costs a pass over the dense tensor. Matrix products that choose a
    dense kernel do not count as fallbacks, and neither does `to_dense()`. Compiled code counts only while it
    is traced.

    Args:
        reset: whether to start counting from zero after this call.

    Example:
        >>> layer = st.sparsify(nn.Linear(10, 10), {"weight": torch.eye(10)})
        >>> _ = st.fallbacks(reset=True)
        >>> sums = layer.weight.cumsum(dim=0)
        >>> [(row.op, row.calls, row.parameter) for row in st.fallbacks().rows]
        [('aten.cumsum.default', 1, 'weight')]
    """
    return Fallbacks(tuple(sorted(tally.read(reset=reset), key=lambda row: (-row.dense_bytes, row.op))))
