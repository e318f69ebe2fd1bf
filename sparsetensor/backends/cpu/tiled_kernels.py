"""The two kernels for products of many tokens. `tiled.py` plans and launches them.

With M the matrix or its transpose, both compute

    out = M @ source + bias                                     (SpMM)
    values_grad = other_operand @ source.T, at M's kept entries (SDDMM)

M has the shape (lines, features), `source` (features, tokens), and `out` and `other_operand` (lines, tokens).
`source` is passed as tiles (`tiles.py`), and the other two as `Operand`s. `by_lists` is the general kernel.
`by_row_updates` handles the transposed product when all tokens fit in one narrow tile.

Each thread owns a range of lines. So every output and every kept weight's gradient is summed by one thread,
in an order that does not depend on the thread count.
"""

from typing import NamedTuple

import numpy as np

from .compiling import KernelBody, helper, kernel
from .features import HAS_BFLOAT16_DOT
from .floats import converted, summed_as
from .list_products import spmm, spmm_and_sddmm
from .lists import Lists, Sorting, Weights, list_columns, list_row, list_rows, write_sums
from .memory import address_of, pointer, prefetch, read_fields, shift
from .numba_types import Pointer, Vector
from .spans import LONGEST_LIST, Mask, slot_between
from .tiles import NARROW, Operand, copy_tile, tile_type
from .vectors import add_scaled, full, load, store, vector_in, width, zeros


class TiledCall(NamedTuple):
    """The arguments that change from call to call. The address of a tensor that is not given is 0."""

    # A `Mask`, a `Shape` and a `Work`, one after another.
    plan_at: int
    values_at: int
    tiles_at: int
    tokens: int
    length: int
    out_at: int
    bias_at: int
    other_operand_at: int
    values_grad_at: int
    work_at: int
    # If the matrix is one slab of several: every tile's totals, and whether they hold earlier slabs' sums.
    carried_at: int
    continues: int


class Shape(NamedTuple):
    """The arguments that describe the matrix, its chunks of lines and its panels of features."""

    start: int
    rows: int
    columns: int
    transposed: int
    row_starts_at: int
    # The first line of each chunk, and the end. Each thread has `chunks` of them.
    edges_at: int
    chunks: int
    # How many of the source's features a panel holds.
    panel: int


class Work(NamedTuple):
    """The byte offset of each array in a thread's work memory, and the memory's total size.

    The first five are the arrays of `Lists`. The next four are for sorting a transposed matrix by column. For
    each line, `totals` holds a vector of sums, and `other_vectors` a vector of the other operand.
    """

    bounds: int
    picks: int
    weights: int
    sums: int
    slots: int
    sorted_columns: int
    row_ends: int
    places: int
    cursors: int
    totals: int
    other_vectors: int
    end: int


@helper
def _set_up(
    call: TiledCall, part: int, value: type, operand: type, weight: type, total: type
) -> tuple[Shape, Work, int, Weights, Lists]:
    """Read the plan, and return it with this thread's work memory, the matrix and its empty lists.

    The first thread also zeroes the gradient's background.
    """
    mask = read_fields(call.plan_at, Mask)
    shape = read_fields(call.plan_at + 8 * len(mask), Shape)
    work = read_fields(call.plan_at + 8 * (len(mask) + len(shape)), Work)
    work_at, values = call.work_at + part * work.end, pointer(call.values_at, value)
    matrix = Weights(
        mask=mask,
        values=values,
        like_operands=pointer(0, operand),
        start=shape.start,
        rows=shape.rows,
        columns=shape.columns,
    )
    lists = Lists(
        bounds=pointer(work_at + work.bounds, np.int64),
        picks=pointer(work_at + work.picks, np.uint16),
        weights=pointer(work_at + work.weights, weight),
        sums=pointer(work_at + work.sums, total),
        slots=pointer(work_at + work.slots, np.int64),
    )
    if call.values_grad_at and part == 0:
        pointer(call.values_grad_at, value)[mask.nnz] = 0
    return shape, work, work_at, matrix, lists


@helper
def _start_totals(zero: Vector, totals: Pointer, bias: Pointer, first: int, count: int) -> None:
    """Set the totals of `count` lines, beginning at line `first`, to their bias, or to zero without one."""
    for line in range(count):
        store(
            full(zero, converted(bias[first + line], totals)) if address_of(bias) else zero,
            totals,
            line * width(zero),
        )


@helper
def _run_panel(
    zero: Vector,
    source: Pointer,
    ahead: int,
    lists: Lists,
    bounds: Pointer,
    count: int,
    totals: Pointer,
    other_vectors: Pointer,
    with_grad: bool,
) -> None:
    """Multiply the lists of `count` lines by one panel of one tile.

    Meanwhile, prefetch the next panel, which is `ahead` bytes long.
    """
    size, coming = width(zero), pointer(address_of(source) + ahead, np.uint8)
    share = (ahead // count + 63) & -64
    for line in range(count):
        for byte in range(line * share, min((line + 1) * share, ahead), 64):
            prefetch(coming, byte)
        total, begin, end = load(zero, totals, line * size), bounds[line], bounds[line + 1]
        if with_grad:
            total = spmm_and_sddmm(total, load(zero, other_vectors, line * size), source, lists, begin, end)
        else:
            total = spmm(total, zero, source, lists, begin, end)
        store(total, totals, line * size)


@kernel
def by_lists(value: type, operand: type, registers: int) -> KernelBody:
    """`out = M @ source + bias` and `values_grad = other_operand @ source.T`, shaped as the module describes.

    The kernel decodes a chunk of lines into lists (`lists.py`), and multiplies the lists by each tile while
    the chunk's totals stay in the cache. `value` is the type of the values, `operand` the type of the dense
    tensors, and `registers` the width of a tile.
    """
    total, tile_element = summed_as(operand), tile_type(operand, registers)
    weight = operand if HAS_BFLOAT16_DOT and tile_element is np.uint32 else total

    def run(arguments_at: int, part: int, parts: int) -> None:
        call, zero = read_fields(arguments_at, TiledCall), zeros(total, registers)
        shape, work, work_at, matrix, lists = _set_up(call, part, value, operand, weight, total)
        lines, features = (shape.columns, shape.rows) if shape.transposed else (shape.rows, shape.columns)
        out = Operand(pointer(call.out_at, operand), call.tokens, lines, call.length)
        other_operand = Operand(pointer(call.other_operand_at, operand), call.tokens, lines, call.length)
        totals = pointer(work_at + work.totals, total)
        other_vectors = pointer(work_at + work.other_vectors, total)
        edges = shift(pointer(shape.edges_at, np.int64), part * shape.chunks)
        starts = pointer(shape.row_starts_at, np.int64)
        cursors = pointer(work_at + work.cursors, np.int64)
        tiles, with_grad = pointer(call.tiles_at, tile_element), call.values_grad_at != 0
        sorting = Sorting(
            columns=pointer(work_at + work.sorted_columns, np.uint16),
            row_ends=pointer(work_at + work.row_ends, np.int64),
            places=pointer(work_at + work.places, np.int64),
        )
        if shape.transposed:
            for row in range(shape.rows):
                position = shape.start + row * shape.columns + edges[0]
                cursors[row] = (
                    slot_between(matrix.mask, position, starts[row], starts[row + 1])
                    if edges[0]
                    else starts[row]
                )
        for chunk in range(shape.chunks):
            first, count = edges[chunk], edges[chunk + 1] - edges[chunk]
            if count == 0:
                continue
            if shape.transposed:
                end = list_columns(matrix, first, count, shape.panel, cursors, lists, sorting, with_grad)
            else:
                for line in range(count):
                    cursors[line] = starts[first + line]
                end = list_rows(matrix, first, count, shape.panel, cursors, lists, with_grad)
            for entry in range(end * with_grad):
                lists.sums[entry] = 0
            for tile in range((call.tokens + width(zero) - 1) // width(zero)):
                if call.carried_at:
                    totals = shift(pointer(call.carried_at, total), (tile * lines + first) * width(zero))
                if not call.continues:
                    _start_totals(zero, totals, pointer(call.bias_at, operand), first, count)
                if with_grad:
                    copy_tile(zero, other_operand, tile, first, count, other_vectors, reading=True)
                for left in range(0, features, shape.panel):
                    source = vector_in(zero, tiles, tile * features + left)
                    next_panel = vector_in(zero, source, min(shape.panel, features - left))
                    ahead = address_of(next_panel) - address_of(source)
                    bounds = shift(lists.bounds, left // shape.panel * count)
                    _run_panel(zero, source, ahead, lists, bounds, count, totals, other_vectors, with_grad)
                if call.out_at:
                    copy_tile(zero, out, tile, first, count, totals, reading=False)
            if with_grad:
                write_sums(matrix, lists, end, pointer(call.values_grad_at, value))

    return run


@kernel
def by_row_updates(value: type, operand: type) -> KernelBody:
    """`out = W.T @ source + bias` and `values_grad = source @ other_operand.T`, for one narrow tile.

    W has the shape (rows, columns), `source` (rows, tokens), and `out` and `other_operand` (columns, tokens).
    Each row of W adds to the totals of its columns, because sorting by column is not worth its cost for so
    few tokens. Each thread handles one chunk of columns.
    """
    total = summed_as(operand)

    def run(arguments_at: int, part: int, parts: int) -> None:
        call, zero = read_fields(arguments_at, TiledCall), zeros(total, NARROW)
        shape, work, work_at, matrix, lists = _set_up(call, part, value, operand, total, total)
        totals = pointer(work_at + work.totals, total)
        other_vectors = pointer(work_at + work.other_vectors, total)
        edges, starts = pointer(shape.edges_at, np.int64), pointer(shape.row_starts_at, np.int64)
        first, count = edges[part], edges[part + 1] - edges[part]
        size, with_grad = width(zero), call.values_grad_at != 0
        _start_totals(zero, totals, pointer(call.bias_at, operand), first, count)
        if with_grad:
            other_operand = Operand(
                pointer(call.other_operand_at, operand), call.tokens, shape.columns, call.length
            )
            copy_tile(zero, other_operand, 0, first, count, other_vectors, reading=True)
        for row in range(shape.rows):
            low = shape.start + row * shape.columns + first
            source = load(zero, pointer(call.tiles_at, total), row * size)
            slot = slot_between(matrix.mask, low, starts[row], starts[row + 1]) if first else starts[row]
            # The prefetch distance: the number of slots to this thread's part of a later row.
            ahead = starts[min(row + 2, shape.rows)] - starts[row]
            for left in range(0, count, LONGEST_LIST):
                kept, end = list_row(
                    matrix, low + left, low + min(left + LONGEST_LIST, count), slot, lists, 0, with_grad
                )
                for coming in range(slot + ahead - 16, slot + kept + ahead + 16, 16):
                    prefetch(matrix.values, coming)
                for entry in range(kept):
                    place = (left + lists.picks[entry]) * size
                    store(add_scaled(load(zero, totals, place), lists.weights[entry], source), totals, place)
                if with_grad:
                    for entry in range(end):
                        lists.sums[entry] = 0
                    spmm_and_sddmm(zero, source, shift(other_vectors, left * size), lists, 0, end)
                    write_sums(matrix, lists, kept, pointer(call.values_grad_at, value))
                slot += kept
        out = Operand(pointer(call.out_at, operand), call.tokens, shape.columns, call.length)
        copy_tile(zero, out, 0, first, count, totals, reading=False)

    return run
