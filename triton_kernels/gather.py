"""Copying the kept entries of a dense buffer into packed values, by their indices."""

import torch
import triton
import triton.language as tl

from .floats import converted
from .launch import Launch

TILE = 1024


@triton.jit(do_not_specialize=["nnz"])
def _gather_kernel(
    dense_ptr: tl.tensor, out_ptr: tl.tensor, indices_ptr: tl.tensor, nnz: tl.int64, TILE: tl.constexpr
) -> None:
    """`out[n] = dense[indices[n]]`, and `out[nnz] = 0`.

    `indices` has the shape (nnz,) and `out` (nnz + 1,). Each program handles TILE slots.
    """
    first = tl.program_id(0).to(tl.int64) * TILE
    slots = first + tl.arange(0, TILE)
    # nnz has no known alignment, so masked accesses would be scalar. Only the last tile needs a mask.
    if first + TILE <= nnz:
        tl.store(out_ptr + slots, converted(tl.load(dense_ptr + tl.load(indices_ptr + slots)), out_ptr))
    else:
        live = slots < nnz
        kept = tl.load(dense_ptr + tl.load(indices_ptr + slots, mask=live, other=0), mask=live, other=0)
        tl.store(out_ptr + slots, converted(kept, out_ptr), mask=slots <= nnz)


def prepare_gather(indices: torch.Tensor) -> Launch:
    """Return the launch `(dense, out)` that writes `dense[indices]` and then one zero, the background."""
    nnz = len(indices)
    return Launch(_gather_kernel, (triton.cdiv(nnz + 1, TILE),), indices_ptr=indices, nnz=nnz, TILE=TILE)
