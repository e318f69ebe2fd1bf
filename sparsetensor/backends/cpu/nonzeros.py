"""Converting between a dense integer vector and its nonzeros plus a bitmask, for pipeline messages.

Marking compares 64 entries at once. The usual gather and scatter kernels then move the nonzeros.
"""

from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..positions import BLOCK
from .bitmasks import count_bits
from .gather import gather_by
from .launch import KernelBody, kernel, launch, thread_count
from .memory import bits_type, pointer, read_fields, shift
from .numba_types import Builder, Context, Intrinsic, NumbaType, Signature, TypingContext, Values
from .scatter import scatter_by
from .spans import Mask

_WORDS = BLOCK // 64


@intrinsic
def _nonzero_bits(typing_context: TypingContext, start: NumbaType) -> Intrinsic:
    """Return a bit for each of the next 64 entries, which is set if the entry is not zero."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        vector = ir.VectorType(context.get_data_type(start.dtype), 64)
        entries = builder.load(builder.bitcast(*args, vector.as_pointer()), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", entries, vector(None)), ir.IntType(64))

    return types.int64(start), generate


class _MarkArguments(NamedTuple):
    dense_at: int
    bitmask_at: int
    length: int


@kernel
def _mark(entry: type) -> KernelBody:
    """`bit i of the bitmask = dense[i] != 0`, and the bits past the end are zero.

    `dense` has the shape (length,), and the bitmask has ceil(length / 64) words of 64 bits.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        arguments = read_fields(arguments_at, _MarkArguments)
        dense, words = pointer(arguments.dense_at, entry), pointer(arguments.bitmask_at, np.int64)
        length, whole = arguments.length, arguments.length // 64
        for word in range(whole * part // parts, whole * (part + 1) // parts):
            words[word] = _nonzero_bits(shift(dense, 64 * word))
        if part == 0 and length % 64:
            words[whole] = 0
            for bit in range(length % 64):
                words[whole] |= np.int64(dense[64 * whole + bit] != 0) << bit

    return run


class _CountArguments(NamedTuple):
    bitmask_at: int
    counts_at: int
    word_count: int


@kernel
def _count() -> KernelBody:
    """`counts[b] = the number of set bits in block b of the bitmask`, on one thread.

    The bitmask has `word_count` words of 64 bits, and `counts` an int64 for each BLOCK bits.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        arguments = read_fields(arguments_at, _CountArguments)
        words, counts = pointer(arguments.bitmask_at, np.int64), pointer(arguments.counts_at, np.int64)
        for first in range(0, arguments.word_count, _WORDS):
            total = 0
            for word in range(first, min(first + _WORDS, arguments.word_count)):
                total += count_bits(words[word])
            counts[first // _WORDS] = total

    return run


def mark(dense: torch.Tensor, bitmask: torch.Tensor) -> None:
    length = dense.numel()
    arguments = _MarkArguments(dense_at=dense.data_ptr(), bitmask_at=bitmask.data_ptr(), length=length)
    launch(_mark(bits_type(dense.dtype)), arguments, threads=thread_count(length))


def count(bitmask: torch.Tensor, counts: torch.Tensor) -> None:
    arguments = _CountArguments(
        bitmask_at=bitmask.data_ptr(), counts_at=counts.data_ptr(), word_count=bitmask.numel() // 8
    )
    launch(_count(), arguments, threads=1)


def compress(dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> None:
    gather_by(_mask(bitmask, starts, values), dense, values)


def expand(values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor) -> None:
    scatter_by(_mask(bitmask, starts, values), values, dense, start=0)


def _mask(bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> Mask:
    return Mask(
        is_bitmask=True,
        code_at=bitmask.data_ptr(),
        block_starts_at=starts.data_ptr(),
        index_bytes=starts.itemsize,
        nnz=values.numel(),
    )
