"""Prevents PyTorch's FSDP from training a packed parameter without its mask.

FSDP would copy the parameter into dense shards. It has no hook, so it is recognised on the call stack when it
first reads the parameter's device, and that read raises an error.
"""

import torch

from ...compat import callers
from ..subclass import SparseTensor
from ..tables import getter, override


@override(getter("device"))
def _device(tensor: SparseTensor) -> torch.device:
    """Both versions of FSDP read every parameter's device before they change any."""
    if tensor._is_param and callers.is_fsdp_setup():
        raise RuntimeError(
            f"PyTorch's FSDP would train {tensor._packed.describe()} without its mask. Use "
            "sparsetensor.distributed.fully_shard, which takes the same arguments"
        )
    return tensor.device
