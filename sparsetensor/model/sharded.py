"""Models that FSDP2 or tensor parallelism has sharded: recognising them, and gathering their state."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeGuard, cast

import torch
import torch.distributed as dist
from torch import nn

from ..tensor import SparseTensor
from . import bare_values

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


def has_packed_part(tensor: object) -> TypeGuard["DTensor"]:
    """Return whether this is a packed tensor under tensor parallelism."""
    return is_shard(tensor) and isinstance(local_part(tensor), SparseTensor)


def cut_dim(tensor: torch.Tensor) -> int | None:
    """Return the dimension along which tensor parallelism has cut the tensor, if it has."""
    if not is_shard(tensor):
        return None
    from .dtensors import ShardSpec

    return ShardSpec.of(tensor).dim


def spread_like(like: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """Return a tensor that is distributed as `like` is, with `local` as this rank's shard."""
    if not is_shard(like):
        return local
    from .dtensors import ShardSpec

    return ShardSpec.of(like).tensor(local)


def own_part(like: "DTensor", whole: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of `whole`, with the sharding, dtype and device of `like`."""
    from .dtensors import ShardSpec

    device = like.device_mesh.device_type if like.is_meta else like.device
    part = ShardSpec.of(like).own_part(whole).to(device, like.dtype)
    return part if isinstance(like, nn.Parameter) else part.to_dense()


def fill(parameter: "DTensor", local: torch.Tensor) -> None:
    """Copy `local` into the parameter's local shard in place, together with its mask if it is packed."""
    from . import dtensors

    dtensors.fill(parameter, local)


def _gathered(shard: "DTensor", layout: bare_values.PackingInfo | None) -> torch.Tensor:
    """Gather the whole tensor on the CPU. A packed tensor stays packed. This is a collective."""
    from . import dtensors

    if has_packed_part(shard):
        return dtensors.gathered(dtensors.ShardSpec.of(shard), shard.to_local())
    values = shard.full_tensor()
    if layout is None or layout.spread is None:
        return values.cpu() if layout is None else layout.tensor(values.cpu())
    if layout.spread.dim is not None:
        values = values.chunk(layout.spread.mesh.size())[layout.spread.mesh.get_local_rank()]
    return dtensors.gathered(layout.spread, layout.tensor(values))


def packing_infos_by_id(model: nn.Module) -> dict[int, bare_values.PackingInfo]:
    """Return the mask and shape of each parameter that holds only its packed values, by its id."""
    return {
        id(parameter): bare_values.packing_infos_of(module)[name]
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name in bare_values.packing_infos_of(module)
    }


def has_shards(model: nn.Module) -> bool:
    """Return whether `fully_shard` or tensor parallelism, ours or PyTorch's, has sharded any of it."""
    return any(map(bare_values.packing_infos_of, model.modules())) or any(map(is_shard, model.parameters()))


def is_under_fsdp(model: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(module, fsdp.FSDPModule) for module in model.modules())


def refuse_if_sharded(model: nn.Module, way_out: str) -> None:
    """Raise a RuntimeError that ends with the advice `way_out`, if the model is sharded."""
    if has_shards(model):
        cause = "fully_shard" if is_under_fsdp(model) else "parallelize_module"
        raise RuntimeError(f"this cannot be done to a model after {cause}: {way_out}")


def write_on_first_rank(model: nn.Module, write: Callable[[dict[str, torch.Tensor]], None]) -> None:
    """Gather the model's whole state, packed and on the host, and call `write` with it on rank 0.

    Every rank must call this. The others wait for rank 0, and raise if it does.
    """
    state = model.state_dict(keep_vars=True)  # This also reshards what a forward pass left gathered.
    layouts = packing_infos_by_id(model)
    shards = {id(value): value for value in state.values() if is_shard(value)}
    whole: dict[int, torch.Tensor] = {}
    device = torch.device("cpu")
    for identity, shard in shards.items():
        device = torch.device(shard.device_mesh.device_type)
        tensor = _gathered(cast("DTensor", shard.detach().to(device)), layouts.get(identity))
        if dist.get_rank() == 0:
            whole[identity] = tensor
    succeeded = torch.zeros((), device=device)
    try:
        if dist.get_rank() == 0:
            write({key: whole.get(id(v), v) for key, v in state.items() if not bare_values.is_digest(key)})
            succeeded += 1
    finally:
        dist.broadcast(succeeded, 0)
    if not succeeded:
        raise RuntimeError("rank 0 could not write the checkpoint: see its error")
