"""Pack and unpack all the tensors of a DDP bucket in one launch.

A row of `chunks` is one program's work, as the six int64 of a `backends.interface.Chunk`: the address of its
part of a mask; that mask's encoding (0 for none, 1 for a bitmask, or the width of its indices in bytes); its
offset in the bucket; its offset in the packed buffer; its count of values; and, for a bitmask, its count of
entries.
"""

import torch
import triton
import triton.language as tl

from .bitmask import block_slots
from .launch import compiler_options


@triton.jit
def _move(in_bucket_ptr: tl.tensor, in_packed_ptr: tl.tensor, live: tl.tensor, PACK: tl.constexpr) -> None:
    """Copy the live lanes from the bucket to the packed buffer or, without PACK, back."""
    if PACK:
        tl.store(in_packed_ptr, tl.load(in_bucket_ptr, mask=live), mask=live)
    else:
        tl.store(in_bucket_ptr, tl.load(in_packed_ptr, mask=live), mask=live)


@triton.jit
def _bucket_kernel(
    bucket_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    PACK: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`packed[n] = bucket[position of the n-th kept entry]` with PACK, and the reverse without.

    `bucket` holds all the tensors' entries, `packed` their kept ones, and `chunks` has the shape (programs,
    6).
    """
    # The columns of `chunks`, and its encoding of a bitmask. Every launch would check globals for changes.
    CODE_AT: tl.constexpr = 0
    ENCODING: tl.constexpr = 1
    BUCKET_OFFSET: tl.constexpr = 2
    PACKED_OFFSET: tl.constexpr = 3
    KEPT: tl.constexpr = 4
    ENTRIES: tl.constexpr = 5
    COLUMNS: tl.constexpr = 6
    BITMASK: tl.constexpr = 1

    row_ptr = chunks_ptr + tl.program_id(0).to(tl.int64) * COLUMNS
    address = tl.load(row_ptr + CODE_AT)
    encoding = tl.load(row_ptr + ENCODING)
    in_bucket_ptr = bucket_ptr + tl.load(row_ptr + BUCKET_OFFSET)
    in_packed_ptr = packed_ptr + tl.load(row_ptr + PACKED_OFFSET)
    if encoding == BITMASK:
        words_ptr = address.to(tl.pointer_type(tl.int32))
        entries, slots, kept = block_slots(words_ptr, tl.load(row_ptr + ENTRIES), BLOCK)
        _move(in_bucket_ptr + entries, in_packed_ptr + slots, kept, PACK)
    else:
        lanes = tl.arange(0, CHUNK)
        live = lanes < tl.load(row_ptr + KEPT)
        if encoding == 4:
            where = tl.load(address.to(tl.pointer_type(tl.int32)) + lanes, mask=live, other=0).to(tl.int64)
        elif encoding == 8:
            where = tl.load(address.to(tl.pointer_type(tl.int64)) + lanes, mask=live, other=0)
        else:
            where = lanes.to(tl.int64)
        _move(in_bucket_ptr + where, in_packed_ptr + lanes, live, PACK)


def pack(bucket: torch.Tensor, packed: torch.Tensor, chunks: torch.Tensor, *, chunk: int, block: int) -> None:
    """Copy the bucket's kept entries into `packed`. A row of `chunks` has at most `block` entries of a
    bitmask, or else `chunk` values."""
    _bucket_kernel[(len(chunks),)](
        bucket_ptr=bucket,
        packed_ptr=packed,
        chunks_ptr=chunks,
        PACK=True,
        CHUNK=chunk,
        BLOCK=block,
        **compiler_options(warps=4),
    )


def unpack(
    bucket: torch.Tensor, packed: torch.Tensor, chunks: torch.Tensor, *, chunk: int, block: int
) -> None:
    """Copy `packed` back to the bucket's kept entries, and leave the others as they are."""
    _bucket_kernel[(len(chunks),)](
        bucket_ptr=bucket,
        packed_ptr=packed,
        chunks_ptr=chunks,
        PACK=False,
        CHUNK=chunk,
        BLOCK=block,
        **compiler_options(warps=4),
    )
