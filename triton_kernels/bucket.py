"""Pack and unpack all the tensors of a DDP bucket in one launch.

A row of `chunks` is one program's work, as six int64: the address of its part of a mask; that mask's encoding
(0 for none, 1 for a bitmask, or the width of its indices in bytes); its offset in the bucket; its offset in
the packed buffer; its count of values; and, for a bitmask, its count of entries.
"""

import torch
import triton
import triton.language as tl

from .bitmask import block_slots


@triton.jit
def _move(in_bucket: tl.tensor, in_packed: tl.tensor, live: tl.tensor, PACK: tl.constexpr) -> None:
    if PACK:
        tl.store(in_packed, tl.load(in_bucket, mask=live), mask=live)
    else:
        tl.store(in_bucket, tl.load(in_packed, mask=live), mask=live)


@triton.jit
def _bucket_kernel(
    bucket: tl.tensor,
    packed: tl.tensor,
    chunks: tl.tensor,
    PACK: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = chunks + tl.program_id(0).to(tl.int64) * 6
    address = tl.load(row)
    encoding = tl.load(row + 1)
    in_bucket = bucket + tl.load(row + 2)
    in_packed = packed + tl.load(row + 3)
    if encoding == 1:
        entries, slots, kept = block_slots(address.to(tl.pointer_type(tl.int32)), tl.load(row + 5), BLOCK)
        _move(in_bucket + entries, in_packed + slots, kept, PACK)
    else:
        lanes = tl.arange(0, CHUNK)
        live = lanes < tl.load(row + 4)
        if encoding == 4:
            where = tl.load(address.to(tl.pointer_type(tl.int32)) + lanes, mask=live, other=0).to(tl.int64)
        elif encoding == 8:
            where = tl.load(address.to(tl.pointer_type(tl.int64)) + lanes, mask=live, other=0)
        else:
            where = lanes.to(tl.int64)
        _move(in_bucket + where, in_packed + lanes, live, PACK)


def pack(bucket: torch.Tensor, packed: torch.Tensor, chunks: torch.Tensor, chunk: int, block: int) -> None:
    """Copy the bucket's kept entries into `packed`. A row of `chunks` has at most `block` entries of a
    bitmask, or else `chunk` values."""
    _bucket_kernel[(len(chunks),)](bucket, packed, chunks, True, chunk, block)


def unpack(bucket: torch.Tensor, packed: torch.Tensor, chunks: torch.Tensor, chunk: int, block: int) -> None:
    """Copy `packed` back to the bucket's kept entries, and leave the others as they are."""
    _bucket_kernel[(len(chunks),)](bucket, packed, chunks, False, chunk, block)
