"""Models that FSDP2 or tensor parallelism has sharded: recognizing them, and reaching their parts."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import nn

from ..tensor import SparseTensor
from . import bare_values
from .local_parts import is_shard as is_shard
from .local_parts import local_part as local_part
from .local_parts import spread_like as spread_like
from .weight import Weight

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def has_packed_part(tensor: object) -> TypeGuard["DTensor"]:
    """Return whether this is a packed tensor under tensor parallelism."""
    return is_shard(tensor) and isinstance(local_part(tensor), SparseTensor)


def cut_dim(tensor: torch.Tensor) -> int | None:
    """Return the dimension along which tensor parallelism has cut the tensor, if it has."""
    if not is_shard(tensor):
        return None
    from .dtensors import ShardSpec

    return ShardSpec.of(tensor).dim


def own_part(like: "DTensor", whole: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of `whole`, with the sharding and the device of `like`."""
    from .dtensors import ShardSpec

    device = like.device_mesh.device_type if like.is_meta else like.device
    part = ShardSpec.of(like).own_part(whole).to(device)
    return part if isinstance(like, nn.Parameter) else part.to_dense()


def fill(parameter: "DTensor", local: torch.Tensor) -> None:
    """Copy `local` into the parameter's local shard in place, together with its mask if it is packed."""
    from . import dtensors

    dtensors.fill(parameter, local)


def weights_by_id(model: nn.Module) -> dict[int, Weight]:
    """Return a `Weight` for each of the model's parameters, by the parameter's id."""
    shards: Mapping[int, Weight] = {}
    if is_sharded(model):
        from .sharded_weights import sharded_weights

        shards = sharded_weights(model)
    return {id(p): shards.get(id(p)) or Weight(name, p) for name, p in model.named_parameters()}


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a DTensor, which is a collective. Return any other tensor as it is."""
    if not is_shard(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    # DTensor logs a warning if one call gathers over several dimensions of a mesh.
    for dim in reversed(range(1, tensor.device_mesh.ndim)):
        tensor = tensor.redistribute(
            placements=[*tensor.placements[:dim], *[Replicate()] * (tensor.device_mesh.ndim - dim)]
        )
    return tensor.full_tensor()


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


def is_sharded(model: nn.Module) -> bool:
    """Return whether the state dict has shards. FSDP2's parameters can be whole after a forward pass."""
    return has_shards(model) or is_under_fsdp(model)


def refuse_if_sharded(model: nn.Module, way_out: str) -> None:
    """Raise a RuntimeError that ends with the advice `way_out`, if the model is sharded."""
    if is_sharded(model):
        cause = "fully_shard" if is_under_fsdp(model) else "parallelize_module"
        raise RuntimeError(f"this cannot be done to a model after {cause}: {way_out}")
