"""Pack and unpack all the tensors of a DDP bucket in one launch.

A row of `chunks` is one program's work, as five int64: the address of its indices, their width in bytes
(0 for a run of dense entries), its offset in the bucket, its offset in the packed buffer, and its count.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _bucket_kernel(
    bucket: tl.tensor, packed: tl.tensor, chunks: tl.tensor, PACK: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    row = chunks + tl.program_id(0).to(tl.int64) * 5
    address = tl.load(row)
    width = tl.load(row + 1)
    lanes = tl.arange(0, CHUNK)
    live = lanes < tl.load(row + 4)
    if width == 4:
        where = tl.load(address.to(tl.pointer_type(tl.int32)) + lanes, mask=live, other=0).to(tl.int64)
    elif width == 8:
        where = tl.load(address.to(tl.pointer_type(tl.int64)) + lanes, mask=live, other=0)
    else:
        where = lanes.to(tl.int64)

    in_bucket = bucket + tl.load(row + 2) + where
    in_packed = packed + tl.load(row + 3) + lanes
    if PACK:
        tl.store(in_packed, tl.load(in_bucket, mask=live), mask=live)
    else:
        tl.store(in_bucket, tl.load(in_packed, mask=live), mask=live)


def pack(bucket: torch.Tensor, packed: torch.Tensor, chunks: torch.Tensor, chunk: int) -> None:
    """Copy the bucket's kept entries into `packed`. No row of `chunks` counts more than `chunk`."""
    _bucket_kernel[(len(chunks),)](bucket, packed, chunks, True, chunk)


def unpack(bucket: torch.Tensor, packed: torch.Tensor, chunks: torch.Tensor, chunk: int) -> None:
    """Copy `packed` back to the bucket's kept entries, and leave the others as they are."""
    _bucket_kernel[(len(chunks),)](bucket, packed, chunks, False, chunk)
