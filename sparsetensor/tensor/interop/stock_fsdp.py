"""Stock FSDP copies a parameter into plain shards, and would train it on without its mask."""

from typing import Any

import torch

from ...compat import torch_private
from ..subclass import SparseTensor
from ..tables import override

_DEVICE: Any = torch.Tensor.device


@override(_DEVICE.__get__)
def _device(tensor: SparseTensor) -> torch.device:
    """Both versions of FSDP read every parameter's device before they change any."""
    if torch_private.in_fsdp_setup() and tensor._is_param:
        raise RuntimeError(
            f"PyTorch's FSDP would train {tensor._packed.describe()} without its mask. Use "
            "sparsetensor.distributed.fully_shard, which takes the same arguments"
        )
    return tensor.device
