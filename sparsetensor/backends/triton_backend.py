"""Launches `triton_kernels` on the current stream of the tensors' device."""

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
    """Loads and stores keep a number's bits, so only bool, which Triton packs its own way, needs a view."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    launcher = bitmask_kernels.scatter if positions.is_bitmask else scatter_kernels.scatter
    with torch.cuda.device_of(out):
        launcher(_movable(values), positions.code, positions.block_starts, BLOCK, _movable(out), start)


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    with torch.cuda.device_of(values):
        if positions.is_bitmask:
            bitmask_kernels.gather(
                _movable(dense), positions.code, positions.block_starts, BLOCK, _movable(values)
            )
        else:
            gather_kernels.gather(_movable(dense), positions.code, _movable(values))


def pack(bucket: torch.Tensor, plan: BucketPlan, packed: torch.Tensor) -> None:
    with torch.cuda.device_of(bucket):
        bucket_kernels.pack(_movable(bucket), _movable(packed), plan.chunks, CHUNK, BLOCK)


def unpack(packed: torch.Tensor, plan: BucketPlan, bucket: torch.Tensor) -> None:
    with torch.cuda.device_of(bucket):
        bucket_kernels.unpack(_movable(bucket), _movable(packed), plan.chunks, CHUNK, BLOCK)


def threshold_select(
    gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
) -> None:
    with torch.cuda.device_of(residual):
        select_kernels.threshold_select(gradient, residual, factors, *found)


def mark(dense: torch.Tensor, bitmask: torch.Tensor) -> None:
    with torch.cuda.device_of(dense):
        nonzero_kernels.mark(dense, bitmask, BLOCK)


def count(bitmask: torch.Tensor, counts: torch.Tensor) -> None:
    with torch.cuda.device_of(bitmask):
        nonzero_kernels.count(bitmask, counts, BLOCK)


def compress(dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> None:
    with torch.cuda.device_of(dense):
        bitmask_kernels.gather(dense, bitmask, starts, BLOCK, values, background=False)


def expand(values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor) -> None:
    with torch.cuda.device_of(dense):
        bitmask_kernels.scatter(values, bitmask, starts, BLOCK, dense, 0, background=False)
