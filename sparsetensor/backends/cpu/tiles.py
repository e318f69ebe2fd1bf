"""Operands as tiles: for each feature, one vector of consecutive tokens.

In that form a kept weight multiplies a whole vector, whatever the pattern around it.
"""

from array import array
from typing import Any

import numpy as np
import torch

from .launch import Part, helper, kernel, launch, thread_count
from .memory import Pointer, integers, pointer, prefetch, shift
from .vectors import (
    REGISTER_BYTES,
    Vector,
    add_scaled,
    add_sums,
    lanes,
    load,
    partial_dot,
    store,
    transpose_square,
    width,
    zeros,
)

FLOATS = {torch.float32: np.float32, torch.float64: np.float64}

# Registers in a tile's vector. Four amortise a weight's index and value, and still leave backward enough
# of AVX2's sixteen. One serves a few tokens, and a single lane one token, as in generation.
WIDE, NARROW, SINGLE = 4, 1, 0

# To Numba: (pointer, tokens, features, length) of a contiguous `(batch, features, length)` tensor.
Operand = Any


def tile_shape(tokens: int, element_size: int) -> tuple[int, int]:
    """The registers and the tokens of a tile."""
    if tokens == 1:
        return SINGLE, 1
    count = REGISTER_BYTES // element_size
    registers = NARROW if tokens <= 2 * count else WIDE
    return registers, registers * count


@helper
def _transpose(
    source: Pointer, step: int, target: Pointer, target_step: int, rows: int, columns: int
) -> None:
    side = lanes(source)
    whole_rows, whole_columns = rows - rows % side, columns - columns % side
    for row in range(0, whole_rows, side):
        for column in range(0, whole_columns, side):
            transpose_square(
                shift(source, row * step + column),
                step,
                shift(target, column * target_step + row),
                target_step,
            )
        for column in range(whole_columns, columns):
            for edge in range(row, row + side):
                target[column * target_step + edge] = source[edge * step + column]
    for row in range(whole_rows, rows):
        for column in range(columns):
            target[column * target_step + row] = source[row * step + column]


@helper
def exchange(
    like: Vector, operand: Operand, tile: int, first: int, count: int, block: Pointer, reading: bool
) -> None:
    """Read `count` features of a tile, from the `first`, into a vector each in `block`, or write them back.

    Tokens past the operand's last read as zero.
    """
    data, tokens, features, length = operand
    size = width(like)
    token, present = tile * size, min(size, tokens - tile * size)
    if reading and present < size:
        for feature in range(count):
            store(like, block, feature * size)
    if length == 1:
        corner = shift(data, token * features + first)
        if reading:
            _transpose(corner, features, block, size, present, count)
        else:
            _transpose(block, size, corner, features, count, present)
        return
    done = 0
    while done < present:  # Tokens lie side by side already, in a run for each item of the batch.
        item, position = divmod(token + done, length)
        run = min(present - done, length - position)
        for feature in range(count):
            outside = shift(data, (item * features + first + feature) * length + position)
            inside = shift(block, feature * size + done)
            source, target = (outside, inside) if reading else (inside, outside)
            if run == size:
                store(load(like, source, 0), target, 0)
            else:
                for lane in range(run):
                    target[lane] = source[lane]
        done += run


@helper
def announce(like: Vector, operand: Operand, tile: int, first: int, turn: int) -> None:
    """Prefetch one of `lanes` parts of what `exchange` will touch: more rows than the hardware follows."""
    data, _, features, length = operand
    rows = width(like) // lanes(data)
    if length == 1:
        for token in range(tile * width(like) + turn * rows, tile * width(like) + (turn + 1) * rows):
            prefetch(data, token * features + first)


# Features that are tiled at a time: they are still in the L1 cache for the test for inf and NaN.
_STRIP = 64


@kernel
def _tile(value: type, registers: int) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        data_at, tokens, features, length, tiles_at, flaw_at = integers(arguments_at, 6)
        operand, zero = (pointer(data_at, value), tokens, features, length), zeros(value, registers)
        size, strips = width(zero), (features + _STRIP - 1) // _STRIP
        work, flaws = (tokens + size - 1) // size * strips, zero
        for item in range(work * part // parts, work * (part + 1) // parts):
            tile, first = item // strips, item % strips * _STRIP
            block = shift(pointer(tiles_at, value), (tile * features + first) * size)
            count = min(_STRIP, features - first)
            exchange(zero, operand, tile, first, count, block, True)
            for feature in range(count):
                flaws = add_scaled(flaws, 0, load(zero, block, feature * size))  # 0 * inf is NaN.
        add_sums(pointer(flaw_at, value), part, (partial_dot(flaws, zero),))

    return run


def write_tiles(
    operand: torch.Tensor, value: type, shape: tuple[int, int, int], registers: int, tiles_at: int
) -> bool:
    """Write the operand's tiles, one after another, and say whether all its entries are finite.

    `shape` is its tokens, features and length.
    """
    threads = thread_count(shape[0] * shape[1])
    flaws = array("f" if value is np.float32 else "d", [0] * threads)
    launch(_tile(value, registers), threads, operand.data_ptr(), *shape, tiles_at, flaws.buffer_info()[0])
    return not any(flaws)
