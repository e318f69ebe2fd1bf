"""The dense route's product: the fastest dense kernel that stock torch has on this CPU.

On AMD with AVX-512, float32 goes to oneDNN. If the CPU has no instructions for a 16-bit dtype, the weight is
scattered straight into float32. The dense copy and the dense gradient use NumPy's memory, which glibc reuses
better than torch's (`allocation.py`).
"""

import torch
import torch.nn.functional as F

from ...compat.torch_private import onednn_linear
from ..allocation import temporary
from . import features

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# torch sends float32 products to MKL, which does not use AVX-512 on AMD. oneDNN does use it.
PREFERS_ONEDNN = _HAS_ONEDNN and features.IS_AMD and features.HAS_AVX512
# oneDNN sets up a kernel for each new shape, which only pays off from this many multiply-adds.
_MIN_ONEDNN_WORK = 2**22


def dense_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a 16-bit dtype that the CPU has no instructions for, and otherwise the dtype.

    Without those instructions, torch's products in the 16-bit dtype are 8 to 200 times slower.
    """
    native = features.MULTIPLIES_BFLOAT16 if dtype is torch.bfloat16 else features.MULTIPLIES_FLOAT16
    return dtype if dtype.itemsize > 2 or (native and _HAS_ONEDNN) else torch.float32


def dense_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, short_lived: bool = False
) -> torch.Tensor:
    suits_onednn = (
        PREFERS_ONEDNN and x.dtype is torch.float32 and x.dim() > 1 and x.shape[-1] == weight.shape[1]
    )
    if suits_onednn and x.numel() * len(weight) >= _MIN_ONEDNN_WORK and torch.backends.mkldnn.enabled:
        return onednn_linear(x, weight, bias)
    if short_lived and bias is None and x.dim() == 2:
        return torch.mm(x, weight.t(), out=temporary(x, (len(x), len(weight)), (len(weight), 1)))
    return F.linear(x, weight, bias)
