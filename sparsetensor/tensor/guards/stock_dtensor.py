"""Prevents PyTorch's tensor parallelism from training a packed parameter without its mask.

It would replace the parameter with a DTensor of dense shards. A global parameter registration hook raises an
error before that happens.
"""

import sys
from functools import cache

import torch
from torch import nn

from ..view import PackedView


def _refuse_replacement(module: nn.Module, name: str, new: torch.Tensor | None) -> None:
    """Raise if a DTensor is about to replace a packed parameter, which the module still holds at this point.

    The library's own sharding, which keeps the mask, removes the old parameter first and so passes this
    check.
    """
    dtensors = sys.modules.get("torch.distributed.tensor")
    if not isinstance(new, getattr(dtensors, "DTensor", ())):
        return
    old = dict(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)).get(name)
    if isinstance(old, PackedView):
        raise RuntimeError(
            f"{old._packed.describe()} would be replaced by a DTensor, which would train without its mask. "
            "Shard the model with sparsetensor.distributed.fully_shard, or with that module's "
            "ColwiseParallel and RowwiseParallel, or call sparsetensor.densify(model) first"
        )


@cache
def watch_for_dtensors() -> None:
    """Register the global hook that stops a DTensor from replacing a packed parameter."""
    nn.modules.module.register_module_parameter_registration_hook(_refuse_replacement)
