"""Converting entries on their way between packed values and a dense buffer."""

import triton
import triton.language as tl


@triton.jit
def converted(entries: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The entries in the dtype that `target` points to. In that dtype already, they keep their bits."""
    if entries.dtype != target.dtype.element_ty:
        entries = entries.to(tl.float32).to(target.dtype.element_ty)
    return entries
