"""The whole, packed state of a model that `fully_shard` has spread over ranks."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import bare_values


def _is_shard(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if there are shards.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor. Any other as it is."""
    return tensor.to_local() if _is_shard(tensor) else tensor  # type: ignore[attr-defined]


def layouts(model: nn.Module) -> dict[int, bare_values.Layout]:
    """By the id of each parameter that is bare values."""
    return {
        id(parameter): bare_values.layouts_of(module)[name]
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name in bare_values.layouts_of(module)
    }


def has_shards(model: nn.Module) -> bool:
    return any(map(bare_values.layouts_of, model.modules())) or any(map(_is_shard, model.parameters()))


def refuse(model: nn.Module, way_out: str) -> None:
    if has_shards(model):
        raise RuntimeError(f"this cannot be done to a model after fully_shard: {way_out}")


def on_first_rank(use: Callable[[dict[str, Any]], None], model: nn.Module) -> None:
    """A collective. Rank 0 gets the state on the host. The others wait for it, and raise if it does."""
    state = model.state_dict(keep_vars=True)  # It also reshards what a forward pass left whole.
    packed = layouts(model)
    whole: dict[int, Any] = {}
    device = torch.device("cpu")
    for value in state.values():
        if _is_shard(value) and id(value) not in whole:
            device = torch.device(value.device_mesh.device_type)
            values = value.detach().to(device).full_tensor()
            whole[id(value)] = values.cpu() if dist.get_rank() == 0 else None
            if dist.get_rank() == 0 and id(value) in packed:
                whole[id(value)] = packed[id(value)].tensor(whole[id(value)])
    succeeded = torch.zeros((), device=device)
    try:
        if dist.get_rank() == 0:
            use({key: whole.get(id(v), v) for key, v in state.items() if not bare_values.is_digest(key)})
            succeeded += 1
    finally:
        dist.broadcast(succeeded, 0)
    if not succeeded:
        raise RuntimeError("rank 0 could not write the checkpoint: see its error")
