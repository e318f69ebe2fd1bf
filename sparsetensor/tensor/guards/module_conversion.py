"""Making `Module.to` convert a packed parameter by assigning its `.data`, as it does a dense one.

A converted tensor that has torch.compile's protocol would be swapped in with `swap_tensors`. That drops the
parameter's hooks and attributes, and refuses a parameter that DDP or a view holds.
"""

import torch

from ...compat import torch_private
from ..subclass import SparseTensor
from ..tables import override


@override(torch_private.can_assign_data)
def _can_assign_data(tensor: torch.Tensor, converted: torch.Tensor) -> bool:
    """`Module.to` asks this just before it looks for the protocol, which is then hidden from that one look.

    It asks again for the gradient, but does not look. Nor does it if the user has asked for swapping.
    """
    will_look = (
        isinstance(tensor, torch.nn.Parameter) and not torch.__future__.get_swap_module_params_on_conversion()
    )
    if will_look and isinstance(converted, SparseTensor):
        torch_private.hideable_static_method.hide_once(converted)
    return torch_private.can_assign_data(tensor, converted)
