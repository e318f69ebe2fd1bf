"""Converting entries on their way between packed values and a dense buffer."""

import triton
import triton.language as tl


@triton.jit
def converted(entries: tl.tensor, target_ptr: tl.tensor) -> tl.tensor:
    """Convert entries to the dtype that `target_ptr` points to. Entries of that dtype keep their bits."""
    if entries.dtype != target_ptr.dtype.element_ty:
        entries = entries.to(tl.float32).to(target_ptr.dtype.element_ty)
    return entries
