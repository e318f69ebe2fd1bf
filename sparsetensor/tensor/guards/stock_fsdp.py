"""Stopping stock FSDP, which would copy a parameter into plain shards and train it on without its mask."""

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
