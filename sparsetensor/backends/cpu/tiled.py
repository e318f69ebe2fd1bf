"""Products of many tokens that touch only kept entries: planning the work, and launching its kernel.

The source is first transposed into tiles (`tiles.py`), so that each kept weight costs one vector
multiply-add, whatever the mask. The work is then divided in two ways:

- The output features, called lines, are split into chunks with about equal numbers of kept weights. Each
  thread owns a range of chunks, so nothing is summed across threads.
- The source's features are split into panels that stay in the L1 cache or, for a very sparse matrix, in L2.

The backward pass of a tall matrix, such as a language model's head, has a source that is too large for any
cache. That product therefore runs one slab of rows at a time, and carries its sums from slab to slab.

`tiled_kernels.py` has the kernels. In the backward pass they compute the input's gradient and the weight's
gradient together, because both read the same vectors.
"""

import math
from array import array
from itertools import accumulate
from typing import NamedTuple

import torch

from ..interface import Matrix
from .compiling import CompiledKernel
from .features import REGISTER_BYTES
from .floats import STORED_AS
from .launch import launch, thread_count
from .line_starts import line_starts
from .lists import LIST_STEP
from .memory import workspace
from .spans import LIST_SLACK, LONGEST_LIST, kernel_mask
from .tiled_kernels import Shape, TiledCall, Work, by_lists, by_row_updates
from .tiles import NARROW, TileShape, tile_shape, write_tiles

# A panel of source features is read again for every line, so ideally it fits in the L1 cache. The kernel
# lists the kept weights of each line within a panel, and such a list needs about _LIST_WEIGHTS weights to
# amortise its fixed cost, so a sparser matrix gets larger panels, which fit in L2.
_SMALL_PANEL_BYTES, _LARGE_PANEL_BYTES, _LIST_WEIGHTS = 512 * REGISTER_BYTES, 256 * 1024, 48
# Each chunk of lines reads the whole source. To amortise that, a chunk should have _WEIGHTS_PER_FEATURE kept
# weights per source feature, but at most _MAX_LINES lines and _MAX_WEIGHTS weights.
_WEIGHTS_PER_FEATURE, _MAX_LINES, _MAX_WEIGHTS = 32, 1024, 2**18
# Chunks begin at multiples of this many lines, so that no two threads write to one cache line.
_ALIGNMENT = 32
# A line's fixed cost, mostly for its transposes, as an equivalent number of kept weights.
_LINE_COST = 8
# The fewest rows in a slab, and the most slabs, whose plans must all fit in `Positions.tables`.
_SLAB_ROWS, _MAX_SLABS = 2048, 128


class _TiledPlan(NamedTuple):
    """The setup shared by all products with one matrix, pair of dtypes, tile width and thread count."""

    kernel: CompiledKernel
    # A `Mask`, a `Shape` and a `Work`, concatenated. They point into the next two tensors, which the plan
    # keeps alive.
    arguments: "array[int]"
    row_starts: torch.Tensor
    edges: torch.Tensor
    work_bytes: int

    @property
    def nbytes(self) -> int:
        return 8 * len(self.arguments) + self.edges.nbytes


def _panel(features: int, density: float, vector_bytes: int) -> int:
    """Return a panel's number of features, such that the panels are about equal."""
    # A weight takes twice as long with AVX-512's widest vectors, so half as many amortise a list.
    weights = _LIST_WEIGHTS // 2 if vector_bytes == 256 else _LIST_WEIGHTS
    ideal = max(int(weights / density), _SMALL_PANEL_BYTES // vector_bytes)
    return -(-features // -(-features // min(ideal, _LARGE_PANEL_BYTES // vector_bytes, LONGEST_LIST)))


def _chunk_boundaries(before: torch.Tensor, chunks: int, max_lines: int) -> torch.Tensor:
    """Split the lines into chunks of about equal cost. Return each chunk's first line, and then the end.

    `before` holds the number of kept weights before each line. The number of chunks is doubled until no chunk
    has more than `max_lines` lines.
    """
    lines = len(before) - 1
    cost = before - before[0] + _LINE_COST * torch.arange(lines + 1, device="cpu")
    edges = torch.searchsorted(cost, cost[-1] * torch.arange(chunks + 1, device="cpu") // chunks)
    edges = ((edges + _ALIGNMENT // 2) // _ALIGNMENT * _ALIGNMENT).clamp(max=lines)
    edges[-1] = lines
    return edges if int(edges.diff().max()) <= max_lines else _chunk_boundaries(before, 2 * chunks, max_lines)


def _plan(
    matrix: Matrix, dtype: torch.dtype, tile: TileShape, threads: int, *, transposed: bool
) -> _TiledPlan:
    """Choose the kernel, cut the matrix into chunks and panels, and lay out each thread's work memory."""
    positions, values, start, rows, columns = matrix
    lines, features = (columns, rows) if transposed else (rows, columns)
    row_starts, before = line_starts(matrix, by_columns=False), line_starts(matrix, by_columns=transposed)
    kept = max(1, int(before[-1] - before[0]))
    density = kept / (rows * columns)
    panel = _panel(features, density, tile.vector_bytes)
    if transposed and tile.registers == NARROW:
        kernel = by_row_updates(STORED_AS[values.dtype], STORED_AS[dtype])
        edges = _chunk_boundaries(before, threads, lines)
        lists, entries = 0, LONGEST_LIST
    else:
        kernel = by_lists(STORED_AS[values.dtype], STORED_AS[dtype], tile.registers)
        chunks = max(lines / min(_WEIGHTS_PER_FEATURE / density, _MAX_LINES), kept / _MAX_WEIGHTS)
        edges = _chunk_boundaries(before, threads * math.ceil(chunks / threads), LONGEST_LIST)
        lists = int(edges.diff().max()) * -(-features // panel)
        entries = int(before[edges].diff().max()) + (LIST_STEP - 1) * lists
    chunk = int(edges.diff().max())
    entries += LIST_SLACK
    summed = max(4, dtype.itemsize)
    sizes = {
        "bounds": 8 * (lists + 1),
        "picks": 2 * entries,
        "weights": summed * entries,
        "sums": summed * entries,
        "slots": 8 * entries,
        "sorted_columns": 2 * entries * transposed,
        "row_ends": 8 * panel,
        "places": 8 * chunk,
        "cursors": 8 * (rows if transposed else chunk),
        "totals": chunk * tile.registers * REGISTER_BYTES,
        "other_vectors": chunk * tile.registers * REGISTER_BYTES,
    }
    offsets = accumulate(((size + 63) & -64 for size in sizes.values()), initial=0)
    work = Work(**dict(zip([*sizes, "end"], offsets)))
    shape = Shape(
        start=start,
        rows=rows,
        columns=columns,
        transposed=transposed,
        row_starts_at=row_starts.data_ptr(),
        edges_at=edges.data_ptr(),
        chunks=(len(edges) - 1) // threads,
        panel=panel,
    )
    arguments = array("q", [*kernel_mask(positions), *shape, *work])
    return _TiledPlan(kernel, arguments, row_starts, edges, work_bytes=threads * work.end)


def _cached_plan(
    matrix: Matrix, dtype: torch.dtype, tile: TileShape, threads: int, *, transposed: bool
) -> _TiledPlan:
    positions, values, start, rows, columns = matrix
    key = "tiled", start, rows, columns, transposed, values.dtype, dtype, tile.registers, threads
    return positions.table(key, lambda: _plan(matrix, dtype, tile, threads, transposed=transposed))


def _slabs(rows: int, columns: int) -> list[range]:
    """Split the rows of a matrix into ranges of about equal length, for its transposed product."""
    count = max(1, min(rows // max(_SLAB_ROWS, 2 * columns), _MAX_SLABS))
    return [range(rows * number // count, rows * (number + 1) // count) for number in range(count)]


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def multiply(
    matrix: Matrix,
    source: torch.Tensor,
    *,
    transposed: bool,
    length: int,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    other_operand: torch.Tensor | None = None,
    values_grad: torch.Tensor | None = None,
) -> bool:
    """Run `SparseProducts.multiply`: copy the source to tiles, and launch `by_lists` or `by_row_updates`."""
    # An SDDMM is symmetric in its operands, so swap them: walking the matrix by rows needs no sort.
    if out is None and transposed:
        assert other_operand is not None
        return multiply(
            matrix,
            other_operand,
            transposed=False,
            length=length,
            other_operand=source,
            values_grad=values_grad,
        )
    positions, values, start, rows, columns = matrix
    lines, features = (columns, rows) if transposed else (rows, columns)
    tokens, dtype = source.numel() // features, source.dtype
    tile = tile_shape(tokens, dtype)
    tiles = -(-tokens // tile.tokens)
    slabs = _slabs(features, lines) if transposed and tile.registers != NARROW else [range(features)]
    kept = positions.nnz * rows * columns // positions.numel
    threads = thread_count((kept + _LINE_COST * lines) * (tiles * tile.registers + 1))
    if values_grad is not None and rows * columns < positions.numel:
        values_grad.zero_()
    carried_bytes = tiles * lines * tile.registers * REGISTER_BYTES
    carried = source.new_empty(carried_bytes, dtype=torch.uint8) if len(slabs) > 1 else None
    for slab in slabs:
        part = Matrix(positions, values, start + slab.start * columns, len(slab), columns)
        plan = _cached_plan(part if transposed else matrix, dtype, tile, threads, transposed=transposed)
        tile_bytes = (tiles * len(slab) * tile.vector_bytes + 63) & -64
        memory, tiles_at = workspace(tile_bytes + plan.work_bytes)
        finite = write_tiles(source, slab, tiles_at, tokens=tokens, length=length, registers=tile.registers)
        if out is not None and not finite:
            return False
        plan_at, _ = plan.arguments.buffer_info()
        call = TiledCall(
            plan_at=plan_at,
            values_at=values.data_ptr(),
            tiles_at=tiles_at,
            tokens=tokens,
            length=length,
            out_at=_address(out) if slab.stop == features else 0,
            bias_at=_address(bias),
            other_operand_at=_address(other_operand),
            values_grad_at=_address(values_grad),
            work_at=tiles_at + tile_bytes,
            carried_at=_address(carried),
            continues=slab.start > 0,
        )
        launch(plan.kernel, call, threads=threads)
        del memory
    return True
