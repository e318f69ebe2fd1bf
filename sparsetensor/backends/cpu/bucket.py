"""Pack and unpack all the tensors of a DDP bucket in one call, a row of `BucketPlan.chunks` at a time."""

import numpy as np
import torch

from ..interface import BucketPlan
from .launch import Part, helper, kernel, launch, thread_count
from .memory import Pointer, bits_type, integers, pointer, shift


@helper
def _move(bucket: Pointer, packed: Pointer, indices: Pointer, count: int, packing: bool) -> None:
    if packing:
        for slot in range(count):
            packed[slot] = bucket[indices[slot]]
    else:
        for slot in range(count):
            bucket[indices[slot]] = packed[slot]


@kernel
def _bucket(value: type) -> Part:
    def run(arguments_at: int, part: int, parts: int) -> None:
        bucket_at, packed_at, chunks_at, chunks, packing = integers(arguments_at, 5)
        for chunk in range(chunks * part // parts, chunks * (part + 1) // parts):
            indices_at, width, bucket_offset, packed_offset, count = integers(chunks_at + 5 * 8 * chunk, 5)
            bucket = shift(pointer(bucket_at, value), bucket_offset)
            packed = shift(pointer(packed_at, value), packed_offset)
            if width == 4:
                _move(bucket, packed, pointer(indices_at, np.int32), count, packing)
            elif width == 8:
                _move(bucket, packed, pointer(indices_at, np.int64), count, packing)
            else:
                source, target = (bucket, packed) if packing else (packed, bucket)
                for slot in range(count):
                    target[slot] = source[slot]

    return run


def _launch(bucket: torch.Tensor, packed: torch.Tensor, plan: BucketPlan, packing: bool) -> None:
    chunks = plan.chunks
    arguments = bucket.data_ptr(), packed.data_ptr(), chunks.data_ptr(), len(chunks), packing
    launch(_bucket(bits_type(bucket)), thread_count(plan.packed_size), *arguments)


def pack(bucket: torch.Tensor, plan: BucketPlan, packed: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=True)


def unpack(packed: torch.Tensor, plan: BucketPlan, bucket: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=False)
