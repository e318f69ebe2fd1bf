"""Stopping stock tensor parallelism, which would put plain shards in a packed parameter's place."""

import sys
from functools import cache

import torch
from torch import nn

from ..view import PackedView


def _refuse_replacement(module: nn.Module, name: str, new: torch.Tensor | None) -> None:
    """Raise if a DTensor is about to replace a packed parameter. The module still has the old one.

    Code that carries the mask over to its shards removes the old parameter first.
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
    """From now on, refuse to let a DTensor replace a packed parameter."""
    nn.modules.module.register_module_parameter_registration_hook(_refuse_replacement)
