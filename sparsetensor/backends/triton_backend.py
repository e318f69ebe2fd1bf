"""The "triton" backend: it launches `triton_kernels` on the current stream of the tensors' device.

It implements `Backend`, which documents each function.
"""

import torch
import triton

from ..triton_kernels import bitmask as bitmask_kernels
from ..triton_kernels import bucket as bucket_kernels
from ..triton_kernels import gather as gather_kernels
from ..triton_kernels import nonzeros as nonzero_kernels
from ..triton_kernels import scatter as scatter_kernels
from ..triton_kernels import threshold_select as select_kernels
from .interface import CHUNK, BucketPlan, Candidates
from .positions import BLOCK, Positions

# Triton decides this when a kernel is defined, so it is read once, beside their import.
INTERPRETED: bool = triton.knobs.runtime.interpret


def _movable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a dtype whose bits Triton's loads and stores keep.

    Only bool needs a view, because Triton packs it in its own way.
    """
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    launcher = bitmask_kernels.scatter if positions.is_bitmask else scatter_kernels.scatter
    with torch.cuda.device_of(out):
        launcher(
            _movable(values), positions.code, positions.block_starts, _movable(out), start=start, block=BLOCK
        )


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    with torch.cuda.device_of(values):
        if positions.is_bitmask:
            bitmask_kernels.gather(
                _movable(dense), positions.code, positions.block_starts, _movable(values), block=BLOCK
            )
        else:
            gather_kernels.gather(_movable(dense), positions.code, _movable(values))


def pack(bucket: torch.Tensor, plan: BucketPlan, packed: torch.Tensor) -> None:
    with torch.cuda.device_of(bucket):
        bucket_kernels.pack(_movable(bucket), _movable(packed), plan.chunks, chunk=CHUNK, block=BLOCK)


def unpack(packed: torch.Tensor, plan: BucketPlan, bucket: torch.Tensor) -> None:
    with torch.cuda.device_of(bucket):
        bucket_kernels.unpack(_movable(bucket), _movable(packed), plan.chunks, chunk=CHUNK, block=BLOCK)


def threshold_select(
    gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
) -> None:
    with torch.cuda.device_of(residual):
        select_kernels.threshold_select(
            gradient,
            residual,
            factors,
            values=found.values,
            indices=found.indices,
            counts=found.counts,
            tie_slots=found.tie_slots,
        )


def mark(dense: torch.Tensor, bitmask: torch.Tensor) -> None:
    with torch.cuda.device_of(dense):
        nonzero_kernels.mark(dense, bitmask, block=BLOCK)


def count(bitmask: torch.Tensor, counts: torch.Tensor) -> None:
    with torch.cuda.device_of(bitmask):
        nonzero_kernels.count(bitmask, counts, block=BLOCK)


def compress(dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> None:
    with torch.cuda.device_of(dense):
        bitmask_kernels.gather(dense, bitmask, starts, values, block=BLOCK, background=False)


def expand(values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor) -> None:
    with torch.cuda.device_of(dense):
        bitmask_kernels.scatter(values, bitmask, starts, dense, start=0, block=BLOCK, background=False)
