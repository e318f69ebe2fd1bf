"""Prevents `Module.to` from dropping a packed parameter's hooks and attributes.

`Module.to` converts a dense parameter by assigning its `.data`. But if the converted tensor implements
torch.compile's subclass protocol, `Module.to` uses `swap_tensors`, which drops the hooks and attributes, and
fails if DDP or a view holds the parameter. So this module hides the protocol from that one check.
"""

import torch

from ...compat import torch_private
from ..subclass import SparseTensor
from ..tables import override


@override(torch_private.can_assign_data)
def _can_assign_data(tensor: torch.Tensor, converted: torch.Tensor) -> bool:
    """Hide the protocol from the `hasattr` check that `Module.to` makes right after it calls this function.

    `Module.to` makes that check only for a parameter, and not for its gradient. It skips the check if the
    user has called `torch.__future__.set_swap_module_params_on_conversion(True)`.
    """
    hasattr_check_follows = (
        isinstance(tensor, torch.nn.Parameter) and not torch.__future__.get_swap_module_params_on_conversion()
    )
    if hasattr_check_follows and isinstance(converted, SparseTensor):
        torch_private.hideable_static_method.hide_once(converted)
    return torch_private.can_assign_data(tensor, converted)
