"""Transposing operands into tiles, which hold one vector of consecutive tokens for each feature.

In this layout a kept weight multiplies a whole vector, whatever the mask around it. A tile's vectors are four
registers wide, or one register for a few tokens. Wide tiles of bfloat16 stay 16 bits per token, and with
AVX-512 BF16 one dot product instruction handles two weights.
"""

from array import array
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from .compiling import KernelBody, helper, kernel
from .features import REGISTER_BYTES
from .floats import STORED_AS, converted, summed_as
from .launch import launch, thread_count
from .memory import pointer, read_fields, scratch, shift
from .numba_types import Pointer, Vector
from .vectors import (
    add_scaled,
    add_sums,
    as_picked,
    lanes,
    load,
    partial_dot,
    store,
    transpose_square,
    vector_in,
    width,
    zeros,
)

# The width of a tile's vectors, in accumulator registers. Four amortise the loads of a weight's index and
# value, and still leave the backward pass enough of AVX2's sixteen registers. One is enough for a few tokens.
WIDE, NARROW = 4, 1


class Operand(NamedTuple):
    """A contiguous `(batch, features, length)` tensor inside a kernel. It has `batch * length` tokens."""

    data: Pointer
    tokens: int
    features: int
    length: int


class TileShape(NamedTuple):
    """The size of a tile's vectors: in accumulator registers, in tokens, and in stored bytes."""

    registers: int
    tokens: int
    vector_bytes: int


def tile_type(operand: type, registers: int) -> type:
    """Return the type of a tile's elements: pairs of bfloat16, or the type of the sums."""
    return np.uint32 if operand is STORED_AS[torch.bfloat16] and registers == WIDE else summed_as(operand)


@lru_cache(maxsize=1024)
def tile_shape(tokens: int, dtype: torch.dtype) -> TileShape:
    """Choose narrow tiles if one register holds all the tokens, and otherwise wide ones."""
    count = REGISTER_BYTES // max(4, dtype.itemsize)
    registers = NARROW if tokens <= count else WIDE
    halved = tile_type(STORED_AS[dtype], registers) is np.uint32
    return TileShape(registers, tokens=registers * count, vector_bytes=registers * REGISTER_BYTES >> halved)


@helper
def _transpose(
    like: Vector, corner: Pointer, stride: int, tokens: int, count: int, block: Pointer, reading: bool
) -> None:
    """Do `copy_tile` for an operand whose tokens are rows, `stride` elements apart, from `corner` on."""
    side, size = lanes(like), width(like)
    whole_tokens, whole_features = tokens - tokens % side, count - count % side
    # Follow the operand's rows. They often share a cache set, which has no room for all of a tile's rows.
    for token in range(0, whole_tokens, side):
        for feature in range(0, whole_features, side):
            outside, inside = shift(corner, token * stride + feature), shift(block, feature * size + token)
            if reading:
                transpose_square(like, outside, stride, inside, size)
            else:
                transpose_square(like, inside, size, outside, stride)
    for token in range(tokens):
        for feature in range(whole_features if token < whole_tokens else 0, count):
            if reading:
                block[feature * size + token] = converted(corner[token * stride + feature], block)
            else:
                corner[token * stride + feature] = converted(block[feature * size + token], corner)


@helper
def _copy_run(like: Vector, source: Pointer, target: Pointer, count: int) -> None:
    """Copy and convert `count` consecutive elements, which are at most one vector."""
    if count == width(like):
        store(load(like, source, 0), target, 0)
    else:
        for lane in range(count):
            target[lane] = converted(source[lane], target)


@helper
def copy_tile(
    like: Vector, operand: Operand, tile: int, first: int, count: int, block: Pointer, reading: bool
) -> None:
    """Copy `count` features of one tile, beginning at feature `first`, between an operand and `block`.

    `block` holds one vector per feature. With `reading`, the copy goes from the operand to `block`, and
    tokens past the operand's last read as zero. Otherwise it goes the other way.
    """
    data, tokens, features, length = operand
    size = width(like)
    token, present = tile * size, min(size, tokens - tile * size)
    if reading and present < size:
        for feature in range(count):
            store(like, block, feature * size)
    if length == 1:
        _transpose(like, shift(data, token * features + first), features, present, count, block, reading)
        return
    done = 0
    while done < present:  # Within each item of the batch, the tokens are already contiguous.
        item, position = divmod(token + done, length)
        run = min(present - done, length - position)
        for feature in range(count):
            outside = shift(data, (item * features + first + feature) * length + position)
            inside = shift(block, feature * size + done)
            if reading:
                _copy_run(like, outside, inside, run)
            else:
                _copy_run(like, inside, outside, run)
        done += run


# The number of features that are tiled at a time. So few are still in the L1 cache when they are checked for
# inf and NaN.
_STRIP = 64
_STRIP_ROOM = _STRIP * WIDE * REGISTER_BYTES // 4


class _Arguments(NamedTuple):
    data_at: int
    tokens: int
    features: int
    length: int
    # The range of features to write.
    first: int
    end: int
    tiles_at: int
    checks_at: int


@kernel
def _tile(stored: type, registers: int) -> KernelBody:
    """`tiles[t, f, n] = operand[token t * width + n, feature first + f]`, with zeros past the last token.

    `tiles` has the shape (ceil(tokens / width), end - first, width), where a vector holds `width` tokens.
    `checks` has a zero for each thread, which becomes NaN if the thread meets an inf or NaN.
    """
    total, element = summed_as(stored), tile_type(stored, registers)

    def run(arguments_at: int, part: int, parts: int) -> None:
        arguments, zero = read_fields(arguments_at, _Arguments), zeros(total, registers)
        tokens, features = arguments.tokens, arguments.end - arguments.first
        operand = Operand(pointer(arguments.data_at, stored), tokens, arguments.features, arguments.length)
        size, strips = width(zero), (features + _STRIP - 1) // _STRIP
        work, checks = (tokens + size - 1) // size * strips, zero
        tiles = pointer(arguments.tiles_at, element)
        block = scratch(pointer(0, total), _STRIP_ROOM)
        for item in range(work * part // parts, work * (part + 1) // parts):
            tile, first = item // strips, item % strips * _STRIP
            count = min(_STRIP, features - first)
            copy_tile(zero, operand, tile, arguments.first + first, count, block, reading=True)
            for feature in range(count):
                vector = load(zero, block, feature * size)
                checks = add_scaled(checks, 0, vector)  # 0 * inf is NaN.
                store(as_picked(vector, tiles), vector_in(zero, tiles, tile * features + first + feature), 0)
        add_sums(pointer(arguments.checks_at, total), part, (partial_dot(checks, zero),))

    return run


def write_tiles(
    operand: torch.Tensor, features: range, tiles_at: int, *, tokens: int, length: int, registers: int
) -> bool:
    """Write the tiles of a range of the operand's features, and return whether all of these are finite."""
    threads = thread_count(tokens * len(features))
    checks = array("d" if operand.dtype is torch.float64 else "f", [0] * threads)
    checks_at, _ = checks.buffer_info()
    arguments = _Arguments(
        data_at=operand.data_ptr(),
        tokens=tokens,
        features=operand.numel() // tokens,
        length=length,
        first=features.start,
        end=features.stop,
        tiles_at=tiles_at,
        checks_at=checks_at,
    )
    launch(_tile(STORED_AS[operand.dtype], registers), arguments, threads=threads)
    return not any(checks)
