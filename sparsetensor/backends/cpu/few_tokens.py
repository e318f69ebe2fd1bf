"""Preparing and launching the kernels of `few_token_kernels.py`.

`costs.py` decides how many tokens count as a few. The limit grows with the density, up to several dozen.
"""

from array import array

import torch

from ..interface import Matrix
from .few_token_kernels import WORD, FewTokenCall, FewTokenShape, across_rows, along_rows, multiplies_pairs
from .floats import STORED_AS
from .launch import launch, thread_count
from .line_starts import line_starts
from .memory import workspace

# The transposed product adds up its panels on one thread, so there should be far fewer panels than rows.
_PANEL_ROWS, _MAX_PANELS = 256, 32


def group_size(value: torch.dtype, operand: torch.dtype, tokens: int, *, transposed: bool) -> int:
    """Return how many tokens to process at once. Their totals for three rows must all fit in registers."""
    if tokens == 1:
        return 1
    return (
        8 if tokens > 4 and not transposed and multiplies_pairs(STORED_AS[value], STORED_AS[operand]) else 4
    )


def _panels(rows: int) -> int:
    """Return how many panels to split the rows into: a power of two, so that threads share them evenly."""
    return min(2 ** (max(rows // _PANEL_ROWS, 2).bit_length() - 1), _MAX_PANELS)


class FewTokens:
    """A `PreparedProduct` that runs `along_rows` or, if transposed, `across_rows`."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype, tokens: int, *, transposed: bool) -> None:
        positions, values, start, rows, columns = matrix
        row_starts = line_starts(matrix, by_columns=False)
        # The kernel reads these by address.
        self._kept_alive = positions.code, row_starts
        padded = -(-columns // WORD) * WORD
        group = group_size(values.dtype, dtype, tokens, transposed=transposed)
        groups = -(-tokens // group)
        row_bytes = (padded // 8 + (padded + WORD) * values.itemsize + 63) & -64
        floats_bytes = 4 * groups * group * padded
        shape = FewTokenShape(
            code_at=positions.code.data_ptr(),
            index_bytes=0 if positions.is_bitmask else positions.code.itemsize,
            nnz=positions.nnz,
            start=start,
            rows=rows,
            columns=columns,
            padded_columns=padded,
            tokens=tokens,
            row_starts_at=row_starts.data_ptr(),
            panels=_panels(rows) if transposed else 0,
            row_bytes=row_bytes,
            thread_bytes=3 * row_bytes + (0 if transposed else floats_bytes),
        )
        self._shape = array("q", shape)
        self._shape_at, _ = self._shape.buffer_info()
        specialise = across_rows if transposed else along_rows
        self._kernel = specialise(STORED_AS[values.dtype], STORED_AS[dtype], group)
        self._work = rows * columns * groups // 2
        self._shared_bytes, self._thread_bytes = shape.panels * floats_bytes, shape.thread_bytes

    def __call__(
        self, values: torch.Tensor, source: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        threads = thread_count(self._work)
        memory, work_at = workspace(self._shared_bytes + threads * self._thread_bytes)
        bias_at = 0 if bias is None else bias.data_ptr()
        # Keywords would take twice as long.
        arguments = FewTokenCall(
            self._shape_at, values.data_ptr(), source.data_ptr(), bias_at, out.data_ptr(), work_at
        )
        launch(self._kernel, arguments, threads=threads)
        del memory
