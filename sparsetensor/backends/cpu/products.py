"""Products that touch only a matrix's kept entries: planning the work, and launching its kernel."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..interface import Matrix, Positions
from .launch import launch, thread_count
from .memory import bits_type, workspace
from .product_kernels import by_columns, by_rows, by_spreading
from .tiles import FLOATS, WIDE, tile_shape, write_tiles
from .vectors import REGISTER_BYTES

# A panel of source features is read again for every line, so it should stay in the L2 cache: 2048 of them
# take 512 KB. Smaller is better while a line still has enough weights in it to repay its fixed cost.
_PANEL_WEIGHTS, _SMALLEST_PANEL, _LARGEST_PANEL = 128, 256, 2048
# Threads' shares begin at multiples of this many lines, so that no two write to one cache line.
_SHARE = 16
# A line's fixed cost, mostly its transposes, in kept weights.
_LINE_COST = 8


def _panel(positions: Positions, features: int) -> int:
    """The size that cuts the features into equal panels."""
    ideal = _PANEL_WEIGHTS * positions.numel // max(positions.nnz, 1)
    return -(-features // -(-features // min(max(ideal, _SMALLEST_PANEL), _LARGEST_PANEL)))


def row_starts(matrix: Matrix, panel: int) -> torch.Tensor:
    """The first slot of each panel of each row, and the slot after the last."""
    positions, _, start, rows, columns = matrix

    def build() -> torch.Tensor:
        lefts = torch.arange(0, columns, panel, device="cpu")
        edges = (torch.arange(rows + 1, device="cpu")[:, None] * columns + lefts).flatten()
        return positions.below(start + edges[: rows * len(lefts) + 1])

    return positions.table(("starts", start, rows, columns, panel), build)


def _column_starts(matrix: Matrix, panel: int) -> torch.Tensor:
    """For each panel of rows, how many of its kept entries lie left of each column, and of the last's end."""
    positions, _, start, rows, columns = matrix

    def build() -> torch.Tensor:
        starts = row_starts(matrix, columns)
        kept = (
            positions.indices[low:high]
            for low, high in pairwise([*starts[:-1:panel].tolist(), int(starts[-1])])
        )
        counts = torch.stack(
            [torch.bincount((indices - start) % columns, minlength=columns) for indices in kept]
        )
        return F.pad(counts.cumsum(1), (1, 0)).to(starts.dtype)

    return positions.table(("columns", start, rows, columns, panel), build)


def _shares(matrix: Matrix, transposed: bool, panel: int, threads: int) -> torch.Tensor:
    """For each thread: its first line, the line after its last, and the room that the threads before it
    need to sort a panel. The last row gives the room for all. Shares cost alike, however uneven the lines."""
    positions, _, start, rows, columns = matrix

    def build() -> torch.Tensor:
        before = (_column_starts(matrix, panel) if transposed else row_starts(matrix, columns)[None]).long()
        lines = before.shape[1] - 1
        cost = (before - before[:, :1]).sum(0) + _LINE_COST * torch.arange(lines + 1, device="cpu")
        edges = torch.searchsorted(cost, cost[-1] * torch.arange(threads + 1, device="cpu") // threads)
        edges = ((edges + _SHARE // 2) // _SHARE * _SHARE).clamp(max=lines)
        edges[-1] = lines
        room = F.pad(before[:, edges].diff().amax(0).cumsum(0), (1, 0))
        return torch.stack([edges, edges.roll(-1), room], 1)

    return positions.table(("shares", start, rows, columns, transposed, panel, threads), build)


class _Plan(NamedTuple):
    """What is the same for every product of a kind with one matrix."""

    kernel: Any
    # The tables that `arguments` points to, kept alive.
    tables: tuple[torch.Tensor, ...]
    arguments: tuple[int, ...]
    work_bytes: int


def _plan(matrix: Matrix, transposed: bool, registers: int, threads: int) -> _Plan:
    positions, values, start, rows, columns = matrix
    panel = _panel(positions, rows if transposed else columns)
    starts = row_starts(matrix, columns if transposed else panel)
    shares = _shares(matrix, transposed, panel, threads)
    sorting = transposed and registers == WIDE
    column_starts = _column_starts(matrix, panel) if sorting else starts
    walk = by_columns if sorting else by_spreading if transposed else by_rows
    kernel = walk(FLOATS[values.dtype], bits_type(positions.indices), registers)
    tables = positions.indices, starts, column_starts, shares
    room = int(shares[-1, 2])
    arguments = *(table.data_ptr() for table in tables), start, rows, columns, panel, room
    work_bytes = 2 * columns * REGISTER_BYTES * transposed
    if sorting:
        work_bytes = 2 * room * values.element_size() + (2 * room + columns) * starts.element_size()
    return _Plan(kernel, tables, arguments, work_bytes)


def multiply(
    matrix: Matrix,
    transposed: bool,
    length: int,
    source: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    partner: torch.Tensor | None,
    sampled: torch.Tensor | None,
) -> bool:
    if out is None and transposed:  # A sample is symmetric, and by rows it needs no sort.
        assert partner is not None
        return multiply(matrix, False, length, partner, None, None, source, sampled)
    positions, values, start, rows, columns = matrix
    lines, features = (columns, rows) if transposed else (rows, columns)
    tokens, itemsize = source.numel() // features, values.element_size()
    registers, size = tile_shape(tokens, itemsize)
    vectors = -(-tokens // size)
    kept = positions.nnz * rows * columns // positions.numel
    threads = thread_count((kept + _LINE_COST * lines) * vectors * (registers or 1))
    key = start, rows, columns, transposed, registers, threads, itemsize
    plan = positions.table(key, lambda: _plan(matrix, transposed, registers, threads))

    tile_bytes = (vectors * size * features * itemsize + 63) & -64
    memory, tiles_at = workspace(tile_bytes + plan.work_bytes)
    finite = write_tiles(source, FLOATS[values.dtype], (tokens, features, length), registers, tiles_at)
    if out is not None and not finite:
        return False
    if sampled is not None:
        sampled.zero_()
    launch(
        plan.kernel,
        threads,
        *plan.arguments,
        *(values.data_ptr(), tiles_at, tokens, lines, length),
        *[0 if tensor is None else tensor.data_ptr() for tensor in (out, bias, partner, sampled)],
        tiles_at + tile_bytes,
    )
    del memory
    return True
