"""The "triton" backend, which launches `triton_kernels` on the current stream of the tensors' device.

It implements `Backend` and `SparseProducts`, which document each function. Scatters and gathers cache their
prepared launches in `Positions.tables`. While `torch.compile` captures a CUDA graph, a custom op passes in
fresh positions over the code that it was given (see `tensor/pattern.py`), so that a replay reads only the
graph's inputs.
"""

import torch
import triton

from ..triton_kernels import bitmask as bitmask_kernels
from ..triton_kernels import gather as gather_kernels
from ..triton_kernels import nonzeros as nonzero_kernels
from ..triton_kernels import scatter as scatter_kernels
from ..triton_kernels import threshold_select as select_kernels
from ..triton_kernels.launch import Launch
from .interface import Candidates
from .positions import BLOCK, Positions
from .triton_products import dense_dtype, dense_linear, multiply, prepare_product, sparse_pays  # noqa: F401

# Triton chooses between compiling and interpreting when a kernel is defined, so the setting is read once,
# right after the kernels are imported.
INTERPRETED: bool = triton.knobs.runtime.interpret


def _movable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a dtype whose bits Triton's loads and stores keep.

    Only bool needs a view, because Triton packs it in its own way.
    """
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def _prepare_scatter(positions: Positions, start: int, length: int) -> Launch:
    kernels = bitmask_kernels if positions.is_bitmask else scatter_kernels
    launch = kernels.prepare_scatter(
        positions.code, positions.block_starts, nnz=positions.nnz, start=start, length=length, block=BLOCK
    )
    launch.captured = positions.captured
    return launch


def _prepare_gather(positions: Positions) -> Launch:
    if positions.is_bitmask:
        launch = bitmask_kernels.prepare_gather(
            positions.code, positions.block_starts, nnz=positions.nnz, length=positions.numel, block=BLOCK
        )
    else:
        launch = gather_kernels.prepare_gather(positions.code)
    launch.captured = positions.captured
    return launch


def scatter(values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
    key = "scatter", values.dtype, out.dtype, start, (length := out.numel())
    positions.table(key, lambda: _prepare_scatter(positions, start, length))(_movable(values), _movable(out))


def gather(dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
    key = "gather", dense.dtype, values.dtype
    positions.table(key, lambda: _prepare_gather(positions))(_movable(dense), _movable(values))


def threshold_select(
    gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
) -> None:
    with torch.cuda.device_of(residual):
        select_kernels.threshold_select(gradient, residual, factors, **found._asdict())


def mark(dense: torch.Tensor, bitmask: torch.Tensor) -> None:
    with torch.cuda.device_of(dense):
        nonzero_kernels.mark(dense, bitmask, block=BLOCK)


def count(bitmask: torch.Tensor, counts: torch.Tensor) -> None:
    with torch.cuda.device_of(bitmask):
        nonzero_kernels.count(bitmask, counts, block=BLOCK)


def compress(dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor) -> None:
    bitmask_kernels.prepare_gather(
        bitmask, starts, nnz=len(values), length=len(dense), block=BLOCK, background=False
    )(dense, values)


def expand(values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor) -> None:
    bitmask_kernels.prepare_scatter(
        bitmask, starts, nnz=len(values), start=0, length=len(dense), block=BLOCK, background=False
    )(values, dense)


def probe(device: torch.device) -> None:
    """Launch one small kernel, so that any error that keeps Triton from working on this device is raised."""
    indices, dense = torch.zeros(1, dtype=torch.int32, device=device), torch.zeros(1, device=device)
    gather_kernels.prepare_gather(indices)(dense, dense.new_empty(2))
