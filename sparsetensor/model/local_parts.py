"""Passing between a DTensor and the part of it that this rank holds."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_shard(tensor: object) -> TypeGuard["DTensor"]:
    # DTensor's module is slow to import, and is already loaded if any DTensor exists.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a sharded tensor, outside autograd, and any other tensor as it is."""
    if not is_shard(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def spread_like(like: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """Return a tensor that is distributed as `like` is, with `local` as this rank's part."""
    if not is_shard(like):
        return local
    from ..compat.fsdp_private import distributed_like

    return distributed_like(like, local)
