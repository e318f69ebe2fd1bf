"""Pack and unpack all the tensors of a DDP bucket in one call, a row of `BucketPlan.chunks` at a time."""

from typing import Any

import numpy as np
import torch
from numba import prange

from ..interface import BucketPlan
from .launch import launch, serial, thread_count, threaded
from .memory import Pointer, bits_type, pointer


@serial
def _move(bucket: Pointer, packed: Pointer, indices: Pointer, count: int, packing: bool) -> None:
    if packing:
        for slot in range(count):
            packed[slot] = bucket[indices[slot]]
    else:
        for slot in range(count):
            bucket[indices[slot]] = packed[slot]


@serial
def _part(args: tuple[Any, ...], part: int, parts: int) -> None:
    bucket_at, packed_at, chunks_at, value_type, chunks, packing = args
    for chunk in range(chunks * part // parts, chunks * (part + 1) // parts):
        row = pointer(chunks_at, np.int64(0), 5 * chunk)
        indices_at, width, count = row[0], row[1], row[4]
        bucket, packed = pointer(bucket_at, value_type, row[2]), pointer(packed_at, value_type, row[3])
        if width == 4:
            _move(bucket, packed, pointer(indices_at, np.int32(0), 0), count, packing)
        elif width == 8:
            _move(bucket, packed, pointer(indices_at, np.int64(0), 0), count, packing)
        else:
            source, target = (bucket, packed) if packing else (packed, bucket)
            for slot in range(count):
                target[slot] = source[slot]


@threaded
def _all_parts(parts: int, *args: Any) -> None:
    for part in prange(parts):
        _part(args, part, parts)


def _launch(bucket: torch.Tensor, packed: torch.Tensor, plan: BucketPlan, packing: bool) -> None:
    chunks = plan.chunks
    args = bucket.data_ptr(), packed.data_ptr(), chunks.data_ptr(), bits_type(bucket), len(chunks), packing
    launch(_part, _all_parts, thread_count(plan.packed_size), args)


def pack(bucket: torch.Tensor, plan: BucketPlan, packed: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=True)


def unpack(packed: torch.Tensor, plan: BucketPlan, bucket: torch.Tensor) -> None:
    _launch(bucket, packed, plan, packing=False)
