"""Products: scatter the weight into a dense copy that lasts for one call of the vendor's kernel.

Autograd saves the packed tensor, so backward scatters again.
"""

from typing import Any

import torch

from ...torch_private import OpOverload
from ..packing import plain
from ..tables import Args, Kwargs, rule

aten = torch.ops.aten


@rule(
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten.mv.default,
    aten.addmv.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)
def product(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    return op(*map(plain, args), **kwargs)
