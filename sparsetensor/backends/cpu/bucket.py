"""Pack and unpack all the tensors of a DDP bucket in one call, a row of `BucketPlan.chunks` at a time."""

from typing import NamedTuple

import torch

from ..interface import ALL_KEPT, BITMASK, BucketPlan, Chunk
from .launch import KernelBody, kernel, launch, thread_count
from .memory import bits_type, pointer, read_fields, shift
from .spans import Mask, gather_span, scatter_span

# Indices need no end of their span: their count ends it.
_UNBOUNDED = 2**62
_CHUNK_BYTES = 8 * len(Chunk._fields)


class _Arguments(NamedTuple):
    bucket_at: int
    packed_at: int
    chunks_at: int
    chunk_count: int
    packing: int


@kernel
def _bucket(value: type) -> KernelBody:
    """`packed[n] = bucket[position of the n-th kept entry]` when packing, and the reverse when not.

    `bucket` has the shape (plan.bucket_size,) and `packed` (plan.packed_size,).
    A thread takes a range of chunks.
    """

    def run(arguments_at: int, part: int, parts: int) -> None:
        arguments = read_fields(arguments_at, _Arguments)
        count = arguments.chunk_count
        for number in range(count * part // parts, count * (part + 1) // parts):
            chunk = read_fields(arguments.chunks_at + _CHUNK_BYTES * number, Chunk)
            bucket = shift(pointer(arguments.bucket_at, value), chunk.bucket_offset)
            packed = shift(pointer(arguments.packed_at, value), chunk.packed_offset)
            mask = Mask(
                is_bitmask=chunk.encoding == BITMASK,
                code_at=chunk.code_at,
                block_starts_at=0,
                index_bytes=chunk.encoding,
                nnz=chunk.kept,
            )
            high = chunk.entries if chunk.encoding == BITMASK else _UNBOUNDED
            if chunk.encoding == ALL_KEPT:
                source, target = (bucket, packed) if arguments.packing else (packed, bucket)
                for slot in range(chunk.kept):
                    target[slot] = source[slot]
            elif arguments.packing:
                gather_span(mask, low=0, high=high, slot=0, end=chunk.kept, dense=bucket, values=packed)
            else:
                scatter_span(
                    mask,
                    low=0,
                    high=high,
                    slot=0,
                    values=packed,
                    out=bucket,
                    background=value(0),
                    keep_pruned=True,
                )

    return run


def _launch(bucket: torch.Tensor, packed: torch.Tensor, plan: BucketPlan, *, packing: bool) -> None:
    chunks = plan.chunks
    arguments = _Arguments(
        bucket_at=bucket.data_ptr(),
        packed_at=packed.data_ptr(),
        chunks_at=chunks.data_ptr(),
        chunk_count=chunks.shape[0],
        packing=packing,
    )
    launch(_bucket(bits_type(bucket.dtype)), arguments, threads=thread_count(plan.packed_size))


def pack(bucket: torch.Tensor, plan: BucketPlan, packed: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=True)


def unpack(packed: torch.Tensor, plan: BucketPlan, bucket: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=False)
