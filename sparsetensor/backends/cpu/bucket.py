"""Pack and unpack all the tensors of a DDP bucket in one call, a row of `BucketPlan.chunks` at a time."""

import torch

from ..interface import ALL_KEPT, BITMASK, BucketPlan
from .launch import Part, kernel, launch, thread_count
from .memory import bits_type, integers, pointer, shift
from .spans import Mask, gather_span, scatter_span

_ANYWHERE = 2**62


@kernel
def _bucket(value: type) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        bucket_at, packed_at, chunks_at, chunks, packing = integers(arguments_at, 5)
        for chunk in range(chunks * part // parts, chunks * (part + 1) // parts):
            code_at, encoding, bucket_offset, packed_offset, count, length = integers(
                chunks_at + 6 * 8 * chunk, 6
            )
            bucket = shift(pointer(bucket_at, value), bucket_offset)
            packed = shift(pointer(packed_at, value), packed_offset)
            mask, high = (
                Mask(encoding == BITMASK, code_at, 0, encoding, count),
                length if encoding == BITMASK else _ANYWHERE,
            )
            if encoding == ALL_KEPT:
                source, target = (bucket, packed) if packing else (packed, bucket)
                for slot in range(count):
                    target[slot] = source[slot]
            elif packing:
                gather_span(mask, 0, high, 0, count, bucket, packed)
            else:
                scatter_span(mask, 0, high, 0, packed, bucket, value(0), True)

    return run


def _launch(bucket: torch.Tensor, packed: torch.Tensor, plan: BucketPlan, packing: bool) -> None:
    chunks = plan.chunks
    arguments = bucket.data_ptr(), packed.data_ptr(), chunks.data_ptr(), len(chunks), packing
    launch(_bucket(bits_type(bucket)), thread_count(plan.packed_size), *arguments)


def pack(bucket: torch.Tensor, plan: BucketPlan, packed: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=True)


def unpack(packed: torch.Tensor, plan: BucketPlan, bucket: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=False)
