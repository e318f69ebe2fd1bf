"""The two ways in which a thread walks its share of a tiled product. `tiled.py` plans them.

With M the matrix or its transpose, both compute `out = M @ source + bias`, and the kept entries of
`sampled = partner @ source.T`. Each thread owns a range of output features, and so every output and every
kept weight's gradient is summed by one thread, in an order that does not depend on how many there are.
"""

from typing import Any, NamedTuple

import numpy as np

from .features import HAS_BFLOAT16_DOT
from .floats import converted, summed_as
from .launch import Part, helper, kernel
from .list_products import product, product_and_sample
from .lists import Lists, Sorting, Weights, list_columns, list_row, list_rows, write_sums
from .memory import Pointer, address_of, named, pointer, prefetch, shift
from .spans import LONGEST_LIST, Mask, slot_between
from .tiles import NARROW, exchange, tile_type
from .vectors import Vector, add_scaled, full, load, store, vector_in, width, zeros


class Call(NamedTuple):
    """What changes from call to call. The address of a tensor that is not given is 0."""

    # A `Mask`, a `Shape` and a `Work`, one after another.
    plan_at: int
    values_at: int
    tiles_at: int
    tokens: int
    length: int
    out_at: int
    bias_at: int
    partner_at: int
    sampled_at: int
    work_at: int


class Shape(NamedTuple):
    start: int
    rows: int
    columns: int
    transposed: int
    row_starts_at: int
    # The first line of each chunk, and the end. Each thread has `chunks` of them.
    edges_at: int
    chunks: int
    panel: int


class Work(NamedTuple):
    """Where each part of a thread's work memory begins, in bytes, and where that ends."""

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
    partners: int
    end: int


@helper
def _set_up(
    call: Call, part: int, value: Any, operand: Any, weight: Any, total: Any
) -> tuple[Shape, Work, int, Weights, Lists]:
    mask = named(call.plan_at, Mask)
    shape = named(call.plan_at + 8 * len(mask), Shape)
    work = named(call.plan_at + 8 * (len(mask) + len(shape)), Work)
    work_at, values = call.work_at + part * work.end, pointer(call.values_at, value)
    matrix = Weights(mask, values, pointer(0, operand), shape.start, shape.rows, shape.columns)
    lists = Lists(
        bounds=pointer(work_at + work.bounds, np.int64),
        picks=pointer(work_at + work.picks, np.uint16),
        weights=pointer(work_at + work.weights, weight),
        sums=pointer(work_at + work.sums, total),
        slots=pointer(work_at + work.slots, np.int64),
    )
    if call.sampled_at and part == 0:
        pointer(call.sampled_at, value)[mask.nnz] = 0
    return shape, work, work_at, matrix, lists


@helper
def _start_totals(zero: Vector, totals: Pointer, bias: Pointer, first: int, count: int) -> None:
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
    partners: Pointer,
    sampling: bool,
) -> None:
    """One panel of one tile, for `count` lines. It prefetches the next panel, `ahead` bytes long."""
    size, coming = width(zero), pointer(address_of(source) + ahead, np.uint8)
    share = (ahead // count + 63) & -64
    for line in range(count):
        for byte in range(line * share, min((line + 1) * share, ahead), 64):
            prefetch(coming, byte)
        total, begin, end = load(zero, totals, line * size), bounds[line], bounds[line + 1]
        if sampling:
            total = product_and_sample(total, load(zero, partners, line * size), source, lists, begin, end)
        else:
            total = product(total, zero, source, lists, begin, end)
        store(total, totals, line * size)


@kernel
def by_lists(value: type, operand: type, registers: int) -> Part:
    """List a chunk of lines, and run its lists over each tile while the chunk's totals stay in the cache."""
    total, tile_element = summed_as(operand), tile_type(operand, registers)
    weight = operand if HAS_BFLOAT16_DOT and tile_element is np.uint32 else total

    def run(arguments_at: int, part: int, parts: int) -> None:
        call, zero = named(arguments_at, Call), zeros(total, registers)
        shape, work, work_at, matrix, lists = _set_up(call, part, value, operand, weight, total)
        lines, features = (shape.columns, shape.rows) if shape.transposed else (shape.rows, shape.columns)
        out = pointer(call.out_at, operand), call.tokens, lines, call.length
        partner = pointer(call.partner_at, operand), call.tokens, lines, call.length
        totals, partners = pointer(work_at + work.totals, total), pointer(work_at + work.partners, total)
        edges, starts = (
            shift(pointer(shape.edges_at, np.int64), part * shape.chunks),
            pointer(shape.row_starts_at, np.int64),
        )
        cursors, tiles, sampling = (
            pointer(work_at + work.cursors, np.int64),
            pointer(call.tiles_at, tile_element),
            call.sampled_at != 0,
        )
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
                end = list_columns(matrix, first, count, shape.panel, cursors, lists, sorting, sampling)
            else:
                for line in range(count):
                    cursors[line] = starts[first + line]
                end = list_rows(matrix, first, count, shape.panel, cursors, lists, sampling)
            for entry in range(end * sampling):
                lists.sums[entry] = 0
            for tile in range((call.tokens + width(zero) - 1) // width(zero)):
                _start_totals(zero, totals, pointer(call.bias_at, operand), first, count)
                if sampling:
                    exchange(zero, partner, tile, first, count, partners, True)
                for left in range(0, features, shape.panel):
                    source = vector_in(zero, tiles, tile * features + left)
                    ahead = address_of(
                        vector_in(zero, source, min(shape.panel, features - left))
                    ) - address_of(source)
                    bounds = shift(lists.bounds, left // shape.panel * count)
                    _run_panel(zero, source, ahead, lists, bounds, count, totals, partners, sampling)
                if call.out_at:
                    exchange(zero, out, tile, first, count, totals, False)
            if sampling:
                write_sums(matrix, lists, end, pointer(call.sampled_at, value))

    return run


@kernel
def by_spreading(value: type, operand: type) -> Part:
    """The transposed product of one narrow tile, which would not repay a sort: each row adds to its columns'
    totals. A thread has one chunk."""
    total = summed_as(operand)

    def run(arguments_at: int, part: int, parts: int) -> None:
        call, zero = named(arguments_at, Call), zeros(total, NARROW)
        shape, work, work_at, matrix, lists = _set_up(call, part, value, operand, total, total)
        totals, partners = pointer(work_at + work.totals, total), pointer(work_at + work.partners, total)
        edges, starts = pointer(shape.edges_at, np.int64), pointer(shape.row_starts_at, np.int64)
        first, count, size, sampling = (
            edges[part],
            edges[part + 1] - edges[part],
            width(zero),
            call.sampled_at != 0,
        )
        _start_totals(zero, totals, pointer(call.bias_at, operand), first, count)
        if sampling:
            partner = pointer(call.partner_at, operand), call.tokens, shape.columns, call.length
            exchange(zero, partner, 0, first, count, partners, True)
        for row in range(shape.rows):
            low, source = (
                shape.start + row * shape.columns + first,
                load(zero, pointer(call.tiles_at, total), row * size),
            )
            slot = slot_between(matrix.mask, low, starts[row], starts[row + 1]) if first else starts[row]
            # This thread's piece of a later row: at about the same place in it, but a jump away.
            ahead = starts[min(row + 2, shape.rows)] - starts[row]
            for left in range(0, count, LONGEST_LIST):
                kept, end = list_row(
                    matrix, low + left, low + min(left + LONGEST_LIST, count), slot, lists, 0, sampling
                )
                for coming in range(slot + ahead - 16, slot + kept + ahead + 16, 16):
                    prefetch(matrix.values, coming)
                for entry in range(kept):
                    place = (left + lists.picks[entry]) * size
                    store(add_scaled(load(zero, totals, place), lists.weights[entry], source), totals, place)
                if sampling:
                    for entry in range(end):
                        lists.sums[entry] = 0
                    product_and_sample(zero, source, shift(partners, left * size), lists, 0, end)
                    write_sums(matrix, lists, kept, pointer(call.sampled_at, value))
                slot += kept
        out = pointer(call.out_at, operand), call.tokens, shape.columns, call.length
        exchange(zero, out, 0, first, count, totals, False)

    return run
