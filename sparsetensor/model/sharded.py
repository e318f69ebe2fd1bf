"""Models that `fully_shard` has spread over ranks: recognising them, and gathering their packed state."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import nn

from . import bare_values

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _is_shard(tensor: object) -> TypeGuard["DTensor"]:
    # The module is slow to import, and is loaded already if there are any shards.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a sharded tensor, and any other tensor as it is."""
    return tensor.to_local() if _is_shard(tensor) else tensor


def _all_gathered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if _is_shard(tensor) else tensor


def layouts_by_id(model: nn.Module) -> dict[int, bare_values.Layout]:
    """Return the mask and shape of each parameter that holds only its packed values, by its id."""
    return {
        id(parameter): bare_values.layouts_of(module)[name]
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name in bare_values.layouts_of(module)
    }


def has_shards(model: nn.Module) -> bool:
    """Return whether `fully_shard`, this library's or PyTorch's, was applied to part of the model."""
    return any(map(bare_values.layouts_of, model.modules())) or any(map(_is_shard, model.parameters()))


def refuse_if_sharded(model: nn.Module, way_out: str) -> None:
    """Raise a RuntimeError that ends with the advice `way_out`, if the model is sharded."""
    if has_shards(model):
        raise RuntimeError(f"this cannot be done to a model after fully_shard: {way_out}")


def write_on_first_rank(model: nn.Module, write: Callable[[dict[str, torch.Tensor]], None]) -> None:
    """Gather the model's whole state, packed and on the host, and call `write` with it on rank 0.

    Every rank must call this. The others wait for rank 0, and raise if it does.
    """
    state = model.state_dict(keep_vars=True)  # It also reshards what a forward pass left whole.
    layouts = layouts_by_id(model)
    shards = {id(value): value for value in state.values() if _is_shard(value)}
    whole: dict[int, torch.Tensor] = {}
    device = torch.device("cpu")
    for identity, shard in shards.items():
        device = torch.device(shard.device_mesh.device_type)
        values = _all_gathered(shard.detach().to(device))
        if dist.get_rank() == 0:
            whole[identity] = layouts[identity].tensor(values.cpu()) if identity in layouts else values.cpu()
    succeeded = torch.zeros((), device=device)
    try:
        if dist.get_rank() == 0:
            write({key: whole.get(id(v), v) for key, v in state.items() if not bare_values.is_digest(key)})
            succeeded += 1
    finally:
        dist.broadcast(succeeded, 0)
    if not succeeded:
        raise RuntimeError("rank 0 could not write the checkpoint: see its error")
