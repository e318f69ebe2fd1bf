"""A dense buffer to packed values, by their indices."""

import torch
import triton
import triton.language as tl

from .floats import converted

TILE = 1024


@triton.jit(do_not_specialize=["nnz"])
def _gather_kernel(
    dense: tl.tensor, indices: tl.tensor, out: tl.tensor, nnz: tl.int64, TILE: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE
    slots = first + tl.arange(0, TILE)
    # nnz has no known alignment, so a mask would force scalar accesses. Only the last tile needs one.
    if first + TILE <= nnz:
        tl.store(out + slots, converted(tl.load(dense + tl.load(indices + slots)), out))
    else:
        live = slots < nnz
        kept = tl.load(dense + tl.load(indices + slots, mask=live, other=0), mask=live, other=0)
        tl.store(out + slots, converted(kept, out), mask=slots <= nnz)


def gather(dense: torch.Tensor, indices: torch.Tensor, out: torch.Tensor) -> None:
    """Write `dense[indices]` and then one zero, the background, into `out`."""
    _gather_kernel[(triton.cdiv(out.numel(), TILE),)](dense, indices, out, indices.numel(), TILE)
