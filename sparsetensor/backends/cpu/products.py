"""Products that touch only a matrix's kept entries: planning the work, and launching its kernel."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from ..allocation import allocate
from ..interface import Matrix, Positions
from .launch import launch, thread_count
from .memory import bits_type
from .product_kernels import by_columns, by_rows, by_spreading
from .product_lines import BIAS, PRODUCT, SAMPLE
from .tiles import FLOATS, NARROW, tile_shape, tiled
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
        kept = (positions.indices[low:high] for low, high in pairwise([*starts[:-1:panel].tolist(), int(starts[-1])]))
        counts = torch.stack([torch.bincount((indices - start) % columns, minlength=columns) for indices in kept])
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


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def multiply(
    matrix: Matrix,
    transposed: bool,
    source: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    partner: torch.Tensor | None,
    sampled: torch.Tensor | None,
) -> bool:
    positions, values, start, rows, columns = matrix
    indices = positions.indices
    if out is None and transposed:  # A sample is symmetric, and by rows it needs no sort.
        assert partner is not None
        return multiply(matrix, False, partner, None, None, source, sampled)
    batch, _, length = source.shape
    tokens = batch * length
    registers, size = tile_shape(tokens, source.element_size())
    spreading = transposed and registers == NARROW
    if spreading and sampled is not None:
        done = multiply(matrix, True, source, bias, out, None, None)
        return done and multiply(matrix, True, source, None, None, partner, sampled)

    tiles, finite = tiled(source)
    if out is not None and not finite:
        return False
    lines, features = (columns, rows) if transposed else (rows, columns)
    kept = positions.nnz * rows * columns // positions.numel
    threads = thread_count((kept + _LINE_COST * lines) * -(-tokens // size) * registers)
    panel = _panel(positions, features)
    starts, shares = (
        row_starts(matrix, columns if transposed else panel),
        _shares(matrix, transposed, panel, threads),
    )
    if sampled is not None:
        sampled.zero_()

    kernel = by_rows
    work: list[torch.Tensor | None] = []
    if spreading:
        kernel, work = by_spreading, [allocate(values, columns * REGISTER_BYTES // values.element_size())]
    elif transposed:
        room, sampling = int(shares[-1, 2]), sampled is not None
        sorted_copy = [allocate(like, room) for like in (indices, values, *(values, indices) * sampling)]
        kernel = by_columns
        work = [_column_starts(matrix, panel), indices.new_empty(columns), *sorted_copy, None, None]
    wanted = PRODUCT * (out is not None) + SAMPLE * (sampled is not None) + BIAS * (bias is not None)
    launch(
        kernel(FLOATS[values.dtype], bits_type(indices), registers),
        threads,
        *(
            starts.data_ptr(),
            indices.data_ptr(),
            values.data_ptr(),
            start,
            rows,
            columns,
            panel,
            shares.data_ptr(),
        ),
        *(tiles.data_ptr(), tokens, lines, length, *map(_address, (out, bias, partner, sampled)), wanted),
        *map(_address, work),
    )
    return True
