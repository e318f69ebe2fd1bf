"""Between dense integers and a bitmask with the nonzeros, 64 entries at a time."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..positions import BLOCK
from .bitmasks import count_bits
from .gather import gather_by
from .launch import Part, kernel, launch, thread_count
from .memory import bits_type, integers, pointer, shift
from .scatter import scatter_by
from .spans import Mask

_WORDS = BLOCK // 64


@intrinsic
def _nonzero_bits(typing_context: Any, start: Any) -> Any:
    """A bit for each of the next 64 entries."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(start.dtype), 64)
        entries = builder.load(builder.bitcast(args[0], vector.as_pointer()), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", entries, vector(None)), ir.IntType(64))

    return types.int64(start), generate


@kernel
def _mark(entry: type) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        dense_at, bitmask_at, length = integers(arguments_at, 3)
        dense, words, whole = pointer(dense_at, entry), pointer(bitmask_at, np.int64), length // 64
        for word in range(whole * part // parts, whole * (part + 1) // parts):
            words[word] = _nonzero_bits(shift(dense, 64 * word))
        if part == 0 and length % 64:
            words[whole] = 0
            for bit in range(length % 64):
                words[whole] |= np.int64(dense[64 * whole + bit] != 0) << bit

    return run


@kernel
def _count() -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        bitmask_at, counts_at, length = integers(arguments_at, 3)
        words, counts = pointer(bitmask_at, np.int64), pointer(counts_at, np.int64)
        for first in range(0, length, _WORDS):
            total = 0
            for word in range(first, min(first + _WORDS, length)):
                total += count_bits(words[word])
            counts[first // _WORDS] = total

    return run


def mark(dense: torch.Tensor, bitmask: torch.Tensor) -> None:
    launch(
        _mark(bits_type(dense)), thread_count(len(dense)), dense.data_ptr(), bitmask.data_ptr(), len(dense)
    )


def count(bitmask: torch.Tensor, counts: torch.Tensor) -> None:
    launch(_count(), 1, bitmask.data_ptr(), counts.data_ptr(), len(bitmask) // 8)


def compress(dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> None:
    gather_by(_mask(bitmask, starts, values), dense, values)


def expand(values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor) -> None:
    scatter_by(_mask(bitmask, starts, values), values, dense, 0)


def _mask(bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> Mask:
    return Mask(True, bitmask.data_ptr(), starts.data_ptr(), starts.itemsize, len(values))
